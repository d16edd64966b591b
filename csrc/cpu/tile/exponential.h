// 2^x and tanh on vectors, to about the precision of float32.
#pragma once

#include "cpu/tile/vector.h"

namespace levattn::cpu {
namespace {

constexpr float kLog2E = 1.44269504088896341f;

// 2^x = whole * (1 + excess), for x from -126 to 127.
struct PowerOfTwo {
  Floats whole, excess;

  LEVATTN_ALWAYS_INLINE explicit PowerOfTwo(Floats x) {
    // Adding this rounds x to an integer, and leaves it in the low bits with the exponent's bias.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Floats rounded = x + kRounder, f = x - (rounded - kRounder);
    whole = Floats(Bits(rounded) << 23);
    // A least-squares fit of (2^f - 1) / f on [-1/2, 1/2], with a relative error of 1e-8.
    Floats p = 1.53952528e-4f * f + 1.33907002e-3f;
    p = p * f + 9.61826322e-3f;
    p = p * f + 5.55035752e-2f;
    p = p * f + 0.240226496f;
    excess = (p * f + 0.693147188f) * f;
  }
};

// For x up to 127. Exactly zero for -infinity, and never a denormal number, which would be slow.
LEVATTN_ALWAYS_INLINE Floats exp2(Floats x) {
  const PowerOfTwo power(x);
  return x < -125.f ? Floats{} : power.whole * power.excess + power.whole;
}

// By way of e^y - 1, which keeps its precision near zero, where a large cap puts every score.
LEVATTN_ALWAYS_INLINE Floats tanh(Floats x) {
  const Bits sign = Bits(x) & 0x80000000u;
  const PowerOfTwo power(at_least(Floats(Bits(x) ^ sign) * (-2 * kLog2E), splat(-40.f)));
  const Floats drop = (1.f - power.whole) - power.whole * power.excess;  // 1 - e^(-2|x|)
  return Floats(Bits(drop / (2.f - drop)) | sign);
}

}  // namespace
}  // namespace levattn::cpu
