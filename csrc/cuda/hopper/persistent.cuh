// What the Hopper kernels have in common: one block on each SM takes work items from a queue until
// it is empty. Its first warpgroup moves data and the others compute.
#pragma once

#include <algorithm>

#include "call.h"
#include "cuda/attention/variants.cuh"
#include "cuda/hopper/pair.cuh"
#include "cuda/primitives/cluster.cuh"
#include "cuda/primitives/host.cuh"
#include "cuda/primitives/section_order.h"

namespace levattn::cuda::hopper {

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kMoverWarps = 4;

constexpr int block_threads(int computing_warpgroups) {
  return (computing_warpgroups + 1) * kWarpgroupThreads;
}

// The movers give most of their registers to the warpgroups that compute.
template <int kWarpgroups>
LEVATTN_INLINE void become_mover() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 2 ? 24 : 32));
}

template <int kWarpgroups>
LEVATTN_INLINE void become_computer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 2 ? 240 : 160));
}

template <class Shared, bool kPaired = false>
LEVATTN_INLINE Shared& initialised_shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    publish_shared_writes();
  }
  kPaired ? meet_cluster() : __syncthreads();  // a pair uses each other's barriers
  return shared;
}

// A block fills its SM until the queue is empty, so a collective that came a moment too late would
// wait for the whole kernel. Beside one, some SMs therefore run guests: blocks that leave after one
// item. As they do, a stream of higher priority gets their place, and otherwise the next guest.
struct Queue {
  static constexpr int kGuestShare = 4;  // one SM in four, as NCCL takes up to 32

  int* next;      // null if all items are dealt
  int blocks;     // that run at once
  int residents;  // the first blocks, which stay
  int guests;
  bool paired;    // then the three counts are of pairs
  int dealt = 0;  // waves of items that go to the blocks in order, without the counter

  static Queue of(int* next, int items, const Call& call, bool paired = false) {
    const int blocks = std::min(items, multiprocessor_count() >> paired);
    if (!call.beside_traffic || blocks == items) return {next, blocks, blocks, 0, paired};
    const int residents = blocks - blocks / kGuestShare;
    // Enough to last as long as the residents. Those that find the queue empty leave at once.
    return {next, blocks, residents, std::max(ceil_div(items, kGuestShare), blocks - residents),
            paired};
  }

  // For items that never wait for each other. Dealing saves round trips, which show only in a short
  // call. In a long one a block that starts late would hold its items up.
  static Queue of_independent(int* next, int items, bool are_equal, const Call& call, bool paired) {
    constexpr int kMostKeys = 8192;  // that a block of a short call streams
    Queue queue = of(next, items, call, paired);
    const int waves = ceil_div(items, queue.blocks);
    const bool is_short = int64_t{waves} * call.shape.kv_len <= kMostKeys;
    if (waves == 1 || (is_short && !queue.guests)) queue.deal(are_equal ? waves : 1, items);
    return queue;
  }

  void deal(int waves, int items) {
    dealt = waves;
    if (waves * blocks >= items) next = nullptr;
  }

  // The next item's number, for one thread. `at` is where the block will put it.
  template <class Cursor>
  LEVATTN_INLINE int claim_alone(Cursor at) const {
    if (at.count() < dealt) return at.count() * blocks + (blockIdx.x >> paired);
    if (!next || (at.count() > 0 && blockIdx.x >= residents << paired)) return INT_MAX;
    return dealt * blocks + atomicAdd(next, 1);
  }

  // For a whole warp, after `earlier` claims.
  template <class Box>
  LEVATTN_INLINE int claim(uint32_t earlier, Box& mailbox) const {
    const Cursor<Mailbox::kSlots> at(earlier);
    return uniform(lane_index() == 0 ? mailbox.share(at, [&] { return claim_alone(at); }) : 0);
  }
};

template <class Shared, class Params>
void launch_persistent(void (*kernel)(Params), int warpgroups, const Queue& queue,
                       const Params& params, Stream stream, bool early = false) {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  const int blocks = (queue.residents + queue.guests) << queue.paired;
  stream.launch(kernel,
                {blocks, block_threads(warpgroups), sizeof(Shared), 1 << queue.paired, early},
                params);
}

}  // namespace levattn::cuda::hopper
