// Entry points of the CUDA kernels. Each one only enqueues work on the stream, so CUDA graphs can
// capture it, and throws std::runtime_error if it cannot. A workspace may hold anything on entry.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "call.h"

namespace levattn::cuda {

inline constexpr int kMaxHeadSize = 256;

struct PlanArrays {
  int batch, q_len, kv_len;
  const int* band;  // [batch, 2]: query i may see key j when band[0] <= j - i <= band[1]
  const int *q_ids, *kv_ids;
  Span *q_spans, *kv_spans;
  int* scattered;
};

size_t plan_workspace_bytes(int batch, int q_len, int kv_len);
void plan(const PlanArrays& arrays, void* workspace, cudaStream_t stream);

namespace hopper {

inline constexpr size_t kForwardWorkspaceBytes = sizeof(int);

void forward(const Call& call, const ForwardArrays& arrays, void* workspace, cudaStream_t stream);

size_t backward_workspace_bytes(const Shape& shape);
void backward(const Call& call, const BackwardArrays& arrays, bool deterministic, void* workspace,
              cudaStream_t stream);

}  // namespace hopper

// For every GPU from sm_80 on.
namespace ampere {

void forward(const Call& call, const ForwardArrays& arrays, cudaStream_t stream);

size_t backward_workspace_bytes(const Shape& shape, bool deterministic);
void backward(const Call& call, const BackwardArrays& arrays, bool deterministic, void* workspace,
              cudaStream_t stream);

}  // namespace ampere
}  // namespace levattn::cuda
