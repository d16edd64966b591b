// Blocks of a cluster, which can use each other's shared memory. All their threads meet and leave.
#pragma once

#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda {

// No cluster is launched of code that was compiled for an older GPU.
#if __CUDA_ARCH__ >= 900
LEVATTN_INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
// A block's memory must outlive the others' reads. This one does not wait for stores to land.
LEVATTN_INLINE void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}
template <class Object>
LEVATTN_INLINE const Object& in_block(int rank, const Object& own) {
  return *static_cast<const Object*>(__cluster_map_shared_rank(&own, rank));
}
#else
LEVATTN_INLINE void meet_cluster() { __trap(); }
LEVATTN_INLINE void leave_cluster() {}
template <class Object>
LEVATTN_INLINE const Object& in_block(int, const Object& own) {
  return own;
}
#endif

}  // namespace levattn::cuda
