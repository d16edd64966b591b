// The passes over a whole call. Each cuts it into blocks by its shape alone, never by the number of
// threads, and sums in a fixed order: equal inputs give equal bits.
#pragma once

#include <cstddef>

#include "cpu/kernel.h"
#include "cpu/workers.h"

namespace levattn::cpu {

void forward(const Call& call, const ForwardArrays& arrays, const Workers& workers);

// 16-bit gradients of k and v are summed here in float32 first.
size_t backward_workspace_bytes(const Demand& demand);

void backward(const Call& call, const BackwardArrays& arrays, void* workspace,
              const Workers& workers);

// Of the arrays it needs only the operands.
void sum_score_gradient(const Call& call, const BackwardArrays& arrays, const ScoreSums& sums,
                        const Workers& workers);

}  // namespace levattn::cpu
