// A warp's 16 rows of a matrix product, as the tensor cores leave them in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>
#include <utility>

#define LEVATTN_INLINE __device__ __forceinline__
// Registers can only be indexed by constants, so every loop over them is unrolled.
#define LEVATTN_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace levattn::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;
inline constexpr int kWarpRows = 16;
inline constexpr float kLog2E = 1.4426950408889634f;

// A loop for bodies so long that the compiler would not unroll it.
template <int kCount, class Body>
LEVATTN_INLINE void for_each_index(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

LEVATTN_INLINE int lane_index() { return threadIdx.x % 32; }

// The thread's number, read again. What is derived from it stays inside its loop, where the
// compiler would otherwise compute it beforehand and spill it.
LEVATTN_INLINE uint32_t fresh_thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The shuffle changes no value. It shows the compiler that all lanes agree, which lets it keep
// whatever derives from the value in uniform registers.
LEVATTN_INLINE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
LEVATTN_INLINE int warp_index() { return uniform(threadIdx.x / 32); }

// Each thread holds two rows, and a quarter of the columns of each. The four lanes that share a
// row are a quad.
LEVATTN_INLINE int fragment_row(int r) { return lane_index() / 4 + 8 * r; }
LEVATTN_INLINE int fragment_column(int c) { return c / 2 * 8 + lane_index() % 4 * 2 + c % 2; }

template <int kWidth>
struct Fragment {
  static constexpr int kColumns = kWidth / 4;
  static constexpr int kSize = 2 * kColumns;
  float x[kSize];

  LEVATTN_INLINE float& operator()(int r, int c) { return x[c / 2 * 4 + r * 2 + c % 2]; }

  // The 32 registers that hold 64 columns.
  LEVATTN_INLINE float* panel(int index) { return x + 32 * index; }

  template <int kPartWidth>
  LEVATTN_INLINE Fragment<kPartWidth>& part(int index) {
    return reinterpret_cast<Fragment<kPartWidth>*>(x)[index];
  }

  LEVATTN_INLINE void clear() { LEVATTN_UNROLLED(i, kSize) x[i] = 0.f; }
  LEVATTN_INLINE void scale_rows(const float (&factor)[2]) {
    LEVATTN_UNROLLED(i, kSize) x[i] *= factor[i / 2 % 2];
  }
};

template <class T>
LEVATTN_INLINE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
LEVATTN_INLINE float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

// Leaves what rounding to T takes off each value.
template <class T, int kWidth>
LEVATTN_INLINE void keep_remainder(Fragment<kWidth>& values) {
  LEVATTN_UNROLLED(i, values.kSize / 2) {
    const float2 rounded = unpack_pair<T>(pack_pair<T>(values.x[2 * i], values.x[2 * i + 1]));
    values.x[2 * i] = __fsub_rn(values.x[2 * i], rounded.x);
    values.x[2 * i + 1] = __fsub_rn(values.x[2 * i + 1], rounded.y);
  }
}

// A fragment rounded to 16 bits. Four registers in a row are 16 columns, in the order that both
// the left operand of a matrix product and `stmatrix` take.
template <class T, int kWidth>
struct PackedFragment {
  static constexpr int kSize = kWidth / 4;
  uint32_t x[kSize];

  LEVATTN_INLINE void pack(const float* values) {
    LEVATTN_UNROLLED(i, kSize) x[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  }
  LEVATTN_INLINE void zero(int r, int c) { x[c / 2 * 2 + r] &= c % 2 ? 0x0000FFFF : 0xFFFF0000; }
};

// Of the 8 x 8 values that one such register holds across the warp.
LEVATTN_INLINE uint32_t transposed_square(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

LEVATTN_INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

LEVATTN_INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Exponents past the normal range are clipped.
LEVATTN_INLINE float two_to(int exponent) {
  return __int_as_float((min(max(exponent, -126), 127) + 127) << 23);
}

LEVATTN_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

LEVATTN_INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace levattn::cuda
