// Picks the instance of a kernel that serves a call.
#pragma once

#include <algorithm>

#include "call.h"
#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda {

// The kernels are compiled for each element type and each of these levels. Within a level the
// options are chosen at run time, which keeps the build short.
enum class Level {
  kPlain,
  kExtras,   // a soft cap and dropout
  kGeneral,  // those, a dense mask, a bias, ALiBi, and float32 scaled into float16
};

template <class Element, Level kLevel>
struct Variant {
  using T = Element;
  static constexpr bool kExtras = kLevel >= Level::kExtras, kGeneral = kLevel == Level::kGeneral;
  static constexpr bool kScalable = kGeneral && std::is_same_v<T, __half>;
  // Which have instances for heads above 256.
  static constexpr bool kWide = kGeneral || (!kExtras && std::is_same_v<T, __nv_bfloat16>);
  static constexpr bool kPaged = false;
  static constexpr bool kPlanned = true;       // and so a dense mask comes as bits
  static constexpr bool kIrregular = true;     // a row may be scattered or loose
  static constexpr bool kHidesByBias = false;  // a bias of -infinity hides even a key of NaN
  static constexpr bool kShifts = kGeneral;    // see `Logits::subtract_shifts`
};

template <class Variant>
struct WithShifts : Variant {
  static constexpr bool kShifts = true;
};

template <class Variant>
struct Regular : Variant {
  static constexpr bool kIrregular = false;
};

template <class Element>
using WithExtras = Variant<Element, Level::kExtras>;

template <Level kLevel, class Launch>
void with_element(const Call& call, Launch launch) {
  if (call.dtype == Dtype::kFloat16) return launch(Variant<__half, kLevel>{});
  launch(Variant<__nv_bfloat16, kLevel>{});
}

// The least that has the call's options.
inline Level level_of(const Call& call) {
  if (call.mask.data || call.bias.data || call.slopes || call.head_scales) return Level::kGeneral;
  return call.soft_cap > 0 || call.dropout_seeds ? Level::kExtras : Level::kPlain;
}

// float16 has no kernels of its own for the extras, which would lengthen the build by a sixth.
template <class Launch>
void with_variant(const Call& call, Launch launch) {
  const bool general = level_of(call) == Level::kGeneral, extras = level_of(call) == Level::kExtras;
  const bool half = call.dtype == Dtype::kFloat16;
  const bool wide = call.shape.head_size > kMaxHeadSize || call.shape.value_size > kMaxHeadSize;
  if (general || (extras && half) || (wide && (extras || half))) {
    return with_element<Level::kGeneral>(call, launch);
  }
  if (!extras) return with_element<Level::kPlain>(call, launch);
  launch(WithExtras<__nv_bfloat16>{});
}

// Whether a kernel built for these tiles holds the call. Smaller heads are padded with zeros as
// they load.
template <class Tiles>
bool fits(const Shape& shape) {
  int blocks = 1;
  if constexpr (requires { Tiles::kPaired; }) blocks += Tiles::kPaired;
  return shape.head_size <= blocks * Tiles::kHeadSize &&
         shape.value_size <= blocks * Tiles::kValueSize;
}

// Calls `use(std::integral_constant<int, size>)` with the least of three sizes that holds the
// heads.
template <class Use>
void with_size(int size, Use use) {
  if (size <= 64) return use(std::integral_constant<int, 64>{});
  if (size <= 128) return use(std::integral_constant<int, 128>{});
  use(std::integral_constant<int, 256>{});
}

template <class Use>
void with_size(const Shape& shape, Use use) {
  with_size(std::max(shape.head_size, shape.value_size), use);
}

template <class Tiles, class... Larger, class Use>
auto with_first_fit(const Shape& shape, Use use) {
  if constexpr (sizeof...(Larger) > 0) {
    if (!fits<Tiles>(shape)) return with_first_fit<Larger...>(shape, use);
  }
  return use(Tiles{});
}

}  // namespace levattn::cuda
