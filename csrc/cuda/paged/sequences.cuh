// Finds work among the sequences. Their lengths are known only on the device, and a kernel of its
// own to plan would take longer than each warp does to count for itself.
#pragma once

#include "cuda/primitives/fragment.cuh"
#include "paged_call.h"

namespace levattn::cuda::paged {

struct Found {
  int index;       // of the sequence, or the number of sequences if the unit lies past them all
  int64_t before;  // the units of the sequences before it
};

// A whole warp runs this. `units(sequence)` is its amount of work, and units are numbered through
// all sequences.
template <class Units>
LEVATTN_INLINE Found find_unit(const PagedCall& call, int64_t unit, Units units) {
  const int count = call.used_sequences();
  int64_t before = 0;
  for (int first = 0; first < count; first += 32) {
    const int index = first + lane_index();
    const int64_t own = index < count ? units(call.sequence(index)) : 0;
    int64_t through = own;
    LEVATTN_UNROLLED(bit, 5) {
      const int64_t lower = __shfl_up_sync(kAllLanes, through, 1 << bit);
      if (lane_index() >= 1 << bit) through += lower;
    }
    if (const uint32_t past = __ballot_sync(kAllLanes, before + through > unit)) {
      const int lane = __ffs(past) - 1;
      return {first + lane, before + __shfl_sync(kAllLanes, through - own, lane)};
    }
    before += __shfl_sync(kAllLanes, through, 31);
  }
  return {count, before};
}

// The sum over all sequences. Its loads do not wait for each other, and leave the tables in L1.
template <class Units>
LEVATTN_INLINE int64_t count_units(const PagedCall& call, Units units) {
  const int count = call.used_sequences();
  int64_t sum = 0;
#pragma unroll 8
  for (int index = lane_index(); index < count; index += 32) sum += units(call.sequence(index));
  LEVATTN_UNROLLED(bit, 5) sum += __shfl_xor_sync(kAllLanes, sum, 1 << bit);
  return sum;
}

}  // namespace levattn::cuda::paged
