// Picks the instance of a kernel that serves a call.
#pragma once

#include "call.h"
#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda {

// The kernels are compiled for each element type, with and without the extras: a soft cap and
// dropout. The extras are chosen at run time inside their variant, which keeps the build short.
template <class Element, bool kHasExtras>
struct Variant {
  using T = Element;
  static constexpr bool kExtras = kHasExtras;
};

template <class Launch>
void with_variant(const Call& call, Launch launch) {
  const bool extras = call.soft_cap > 0 || call.dropout_seeds;
  if (call.dtype == Dtype::kFloat16) {
    return extras ? launch(Variant<__half, true>{}) : launch(Variant<__half, false>{});
  }
  return extras ? launch(Variant<__nv_bfloat16, true>{}) : launch(Variant<__nv_bfloat16, false>{});
}

// Whether a kernel built for these tiles holds the call. Smaller heads are padded with zeros as
// they load.
template <class Tiles>
bool fits(const Shape& shape) {
  return shape.head_size <= Tiles::kHeadSize && shape.value_size <= Tiles::kValueSize;
}

template <class Tiles, class... Larger, class Use>
auto with_first_fit(const Shape& shape, Use use) {
  if constexpr (sizeof...(Larger) > 0) {
    if (!fits<Tiles>(shape)) return with_first_fit<Larger...>(shape, use);
  }
  return use(Tiles{});
}

}  // namespace levattn::cuda
