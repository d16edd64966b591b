// Leaves calls with huge logits to the general kernels. Their code for it would slow the others'
// loops by 3% even unused. Only the device knows, so both are launched and one returns at once.
#pragma once

#include "cuda/attention/variants.cuh"
#include "cuda/hopper/backward/rare_rows.cuh"

namespace levattn::cuda::hopper::split {

// Calls `launch(variant, call)` for each of them.
template <class Launch>
void with_standby(const Call& call, Launch launch) {
  with_variant(call, [&]<class Variant>(Variant variant) {
    launch(variant, call);
    if (Variant::kShifts) return;
    Call standby = call;
    standby.only_if_shifted = true;
    with_element<Level::kGeneral>(call, [&](auto general) { launch(general, standby); });
  });
}

template <class Variant>
LEVATTN_INLINE bool stands_down(const Call& call) {
  if (Variant::kShifts && !call.only_if_shifted) return false;
  return has_shifts(call) != Variant::kShifts;
}

}  // namespace levattn::cuda::hopper::split
