// Moves rows between the call's arrays, in their dtype, and float32.
#pragma once

#include "call.h"
#include "cpu/tile/vector.h"

namespace levattn::cpu {
namespace {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Float32 {
  using Stored = Floats;
  static Floats widen(Floats x) { return x; }
  static Floats narrow(Floats x) { return x; }
};

// Both 16-bit formats round to nearest, with ties to even.
struct Bfloat16 {
  using Stored = Halves;
  static Floats widen(Halves x) { return Floats(__builtin_convertvector(x, Bits) << 16); }
  static Halves narrow(Floats x) {
    const Bits rounded = (Bits(x) + 0x7FFF + (Bits(x) >> 16 & 1)) >> 16;
    return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0, Halves);
  }
};

// It never forms a denormal float32, which XLA's threads flush to zero.
struct Float16 {
  using Stored = Halves;
  static constexpr uint32_t kRebias = (127 - 15) << 23, kInfinity = 0x7C00, kLeastNormal = 0x400;

  static Floats widen(Halves x) {
    const Bits all = __builtin_convertvector(x, Bits), size = all & 0x7FFF;
    const Bits tiny = Bits(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    Bits wide = size < kLeastNormal ? tiny : (size << 13) + kRebias;
    wide = size >= kInfinity ? wide + kRebias : wide;
    return Floats(wide | (all ^ size) << 16);
  }
  static Halves narrow(Floats x) {
    const Bits size = Bits(x) & 0x7FFFFFFF;
    // Floats just above a half are 2^-24 apart, as the denormal numbers of float16 are.
    const Bits tiny = Bits(Floats(size) + 0.5f) - Bits(splat(0.5f));
    Bits half = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
    half = Floats(size) < 0x1p-14f ? tiny : half;
    half = Floats(size) >= 0x1p16f ? Bits{} + kInfinity : half;
    half = x == x ? half : Bits{} + (kInfinity | 0x200);
    return __builtin_convertvector(half | (Bits(x) ^ size) >> 16, Halves);
  }
};

template <class Body>
LEVATTN_ALWAYS_INLINE void with_format(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body(Float32{});
  if (dtype == Dtype::kBfloat16) return body(Bfloat16{});
  body(Float16{});
}

// Fills the last vector of `row` up with zeros.
inline void read_row(Dtype dtype, const void* array, int64_t offset, int size, float* row) {
  with_format(dtype, [=]<class Format>(Format) {
    using Stored = typename Format::Stored;
    constexpr int64_t kBytes = sizeof(Stored) / kLanes;
    const char* from = static_cast<const char*>(array) + offset * kBytes;
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      store(row + i, Format::widen(load<Stored>(from + i * kBytes)));
    }
    if (i == size) return;
    Stored rest{};
    std::memcpy(&rest, from + i * kBytes, (size - i) * kBytes);
    store(row + i, Format::widen(rest));
  });
}

// Writes gain * row.
inline void write_row(const float* row, float gain, Dtype dtype, void* array, int64_t offset,
                      int size) {
  with_format(dtype, [=]<class Format>(Format) {
    constexpr int64_t kBytes = sizeof(typename Format::Stored) / kLanes;
    char* to = static_cast<char*>(array) + offset * kBytes;
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      const auto narrowed = Format::narrow(load(row + i) * gain);
      std::memcpy(to + i * kBytes, &narrowed, sizeof narrowed);
    }
    if (i == size) return;
    Floats rest{};
    std::memcpy(&rest, row + i, (size - i) * sizeof(float));
    const auto narrowed = Format::narrow(rest * gain);
    std::memcpy(to + i * kBytes, &narrowed, (size - i) * kBytes);
  });
}

}  // namespace
}  // namespace levattn::cpu
