// The passes over a whole call. Each cuts it into blocks by its shape alone, never by the number of
// threads, and sums in a fixed order: equal inputs give equal bits.
#pragma once

#include <cstddef>

#include "cpu/kernel.h"
#include "cpu/workers.h"

namespace levattn::cpu {

void forward(const Job& job, const ForwardArrays& arrays, const Workers& workers);

// 16-bit gradients of k and v are summed here in float32 first.
size_t backward_workspace_bytes(const Shape& shape, Dtype dtype);

void backward(const Job& job, const BackwardArrays& arrays, void* workspace,
              const Workers& workers);

// `d_bias` is laid out like the bias. Of the arrays it needs only out, d_out and lse.
void bias_gradient(const Job& job, const BackwardArrays& arrays, float* d_bias,
                   const Workers& workers);

}  // namespace levattn::cpu
