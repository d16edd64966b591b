// Entry points of the CUDA kernels. Each one only enqueues work on the stream, so CUDA graphs can
// capture it, and throws std::runtime_error if it cannot. A workspace may hold anything on entry.
#pragma once

#include <cstddef>

#include "cuda/primitives/stream.h"
#include "paged_call.h"

namespace levattn::cuda {

size_t plan_workspace_bytes(const Demand& demand);
void plan(const PlanArrays& arrays, void* workspace, Stream stream);

void pack_mask(const MaskArrays& arrays, Stream stream);

void rearrange_bias(const Rearrangement& arrays, Stream stream);

// Sums over all queries, or all keys, are left as this many, for the caller to add up.
inline constexpr int kFold = 64;

size_t score_sums_bytes(const Demand& demand);
void sum_score_gradient(const Call& call, const BackwardArrays& arrays, const ScoreSums& sums,
                        void* workspace, Stream stream);

using WorkspaceBytes = size_t(const Demand&);
using Forward = void(const Call&, const ForwardArrays&, void* workspace, Stream);
using Backward = void(const Call&, const BackwardArrays&, const Demand&, void* workspace, Stream);

using PagedAttention = void(const PagedCall&, void* workspace, Stream);

// Forward only ever sets these flags.
inline void clear_shifted_rows(const Call& call, const ForwardArrays& arrays, Stream stream) {
  if (arrays.shifts) stream.clear(arrays.shifted_rows, call.shape.batch * sizeof(int));
}

// The kernels for one generation of GPUs.
struct Family {
  WorkspaceBytes* forward_bytes;
  Forward* forward;
  WorkspaceBytes* backward_bytes;
  Backward* backward;
  int largest_size = kMaxHeadSize;
  // Whether `backward` can fill `BackwardArrays::bias_sums` and `d_bias`.
  bool (*sums_bias)(const Shape&) = [](const Shape&) { return false; };
};

namespace hopper {
WorkspaceBytes forward_bytes, backward_bytes;
Forward forward;
Backward backward;
PagedAttention paged_attention;
bool sums_bias(const Shape& shape);
}  // namespace hopper

namespace ampere {
WorkspaceBytes forward_bytes, backward_bytes;
Forward forward;
Backward backward;
PagedAttention paged_attention;
}  // namespace ampere

namespace small {
WorkspaceBytes forward_bytes, backward_bytes;
Forward forward;
Backward backward;
}  // namespace small

// Each follows a family's pass, if the call has `Plan::apart`.
namespace strays {
void forward(const Call& call, const ForwardArrays& arrays, Stream stream);
void backward(const Call& call, const BackwardArrays& arrays, Stream stream);
}  // namespace strays

namespace paged {
WorkspaceBytes workspace_bytes;
}  // namespace paged

inline constexpr Family kHopper{hopper::forward_bytes, hopper::forward,  hopper::backward_bytes,
                                hopper::backward,      2 * kMaxHeadSize, hopper::sums_bias};
// For every GPU from sm_80 on.
inline constexpr Family kAmpere{ampere::forward_bytes, ampere::forward, ampere::backward_bytes,
                                ampere::backward};
// Both of those families use these for calls that would leave most of a tile empty.
inline constexpr Family kSmall{small::forward_bytes, small::forward, small::backward_bytes,
                               small::backward};

}  // namespace levattn::cuda
