// Vectors as wide as the compiler's flags allow, in the notation that GCC and Clang share.
//
// Everything in this folder has internal linkage, because each instruction set gets its own copy.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define LEVATTN_ALWAYS_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define LEVATTN_UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); ++i)

namespace levattn::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also what a comparison gives
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr int whole_vectors(int count) { return (count + kLanes - 1) / kLanes; }

template <class Vector = Floats>
LEVATTN_ALWAYS_INLINE Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// Through a typed pointer, as the compiler must assume that a memcpy overwrites everything.
LEVATTN_ALWAYS_INLINE void store(float* to, Floats x) {
  typedef Floats Unaligned __attribute__((aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

LEVATTN_ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }

// A NaN in `x` passes through.
LEVATTN_ALWAYS_INLINE Floats at_least(Floats x, Floats floor) { return floor > x ? floor : x; }

inline float sum_of_lanes(Floats x) {
  float sum = 0;
  LEVATTN_UNROLLED(lane, kLanes) sum += x[lane];
  return sum;
}

// Alternates the lanes of `a` and `b`, from lane kFirst on.
template <int kFirst, int... kLane>
LEVATTN_ALWAYS_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Each round rotates the bits of an element's (row, lane) index by one.
LEVATTN_ALWAYS_INLINE void transpose_square(Floats (&rows)[kLanes]) {
  constexpr auto kEveryLane = std::make_integer_sequence<int, kLanes>();
  constexpr int kHalf = kLanes / 2, kRounds = __builtin_ctz(kLanes);
  LEVATTN_UNROLLED(round, kRounds) {
    Floats next[kLanes];
    LEVATTN_UNROLLED(i, kHalf) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kHalf], kEveryLane);
      next[2 * i + 1] = interleave<kHalf>(rows[i], rows[i + kHalf], kEveryLane);
    }
    LEVATTN_UNROLLED(i, kLanes) rows[i] = next[i];
  }
}

}  // namespace
}  // namespace levattn::cpu
