// The call's large arrays, and stores to them from registers.
#pragma once

#include "call.h"
#include "cuda/primitives/fragment.cuh"

namespace levattn::cuda {

// Where a tile starts in an Array.
struct Origin {
  int batch, position, head;

  // One of this thread's rows, in a fragment that starts here.
  LEVATTN_INLINE Origin own_row(int r) const { return {batch, position + fragment_row(r), head}; }
};

// A dense [batch, length, heads, size] array of 16-bit values, or of floats.
struct Array {
  const void* data;
  int batch, length, heads, size;
  bool floats = false;
  const int* exponents = nullptr;  // a float row is stored times two to this power

  LEVATTN_INLINE int64_t row_stride() const { return int64_t{heads} * size; }
  template <class Element = uint16_t>
  LEVATTN_INLINE Element* row(Origin at) const {
    return static_cast<Element*>(const_cast<void*>(data)) +
           (int64_t{at.batch} * length + at.position) * row_stride() + at.head * size;
  }
};

inline Array like_q(const Shape& s, const void* data) {
  return {data, s.batch, s.q_len, s.heads, s.head_size};
}
inline Array like_k(const Shape& s, const void* data) {
  return {data, s.batch, s.kv_len, s.kv_heads, s.head_size};
}
inline Array like_v(const Shape& s, const void* data) {
  return {data, s.batch, s.kv_len, s.kv_heads, s.value_size};
}
inline Array like_out(const Shape& s, const void* data) {
  return {data, s.batch, s.q_len, s.heads, s.value_size};
}

struct GradientArrays {
  Array dq, dk, dv;

  GradientArrays(const Call& call, const BackwardArrays& arrays)
      : dq(like_q(call.shape, arrays.dq)),
        dk(like_k(call.shape, arrays.dk)),
        dv(like_v(call.shape, arrays.dv)) {
    dq.floats = call.head_scales;
    dk.floats = dv.floats = arrays.float_keys;
    dq.exponents = arrays.dq_exponents;
    dk.exponents = arrays.dk_exponents;
    dv.exponents = arrays.dv_exponents;
  }
};

// Stores 8 bytes if `place < end`. As a predicate: the compiler would put a branch around each.
LEVATTN_INLINE void store_before(int place, int end, uint16_t* to, uint32_t low, uint32_t high) {
  asm volatile(
      "{ .reg .pred p; setp.lt.s32 p, %3, %4; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(to),
      "r"(low), "r"(high), "r"(place), "r"(end)
      : "memory");
}

// Stores `factor` times a thread's two rows, as far as the array goes. Neighbouring lanes swap half
// of what they hold, so that a quad writes a whole 32-byte sector.
template <class T, int kWidth>
LEVATTN_INLINE void store_two_rows(const Array& array, const Origin (&at)[2],
                                   Fragment<kWidth>& rows, float factor, int first_column = 0) {
  const bool odd = lane_index() % 2;
  const int column = first_column + lane_index() % 4 / 2 * 4 + odd * 8;
  LEVATTN_UNROLLED(r, 2) {
    const auto pair = [&](int c) {
      return pack_pair<T>(rows(r, c) * factor, rows(r, c + 1) * factor);
    };
    const int columns_left = at[r].position < array.length ? array.size - column : 0;
    uint16_t* out = array.row(at[r]) + column;
    LEVATTN_UNROLLED(i, kWidth / 16) {
      const uint32_t low = pair(4 * i), high = pair(4 * i + 2);
      const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      store_before(16 * i, columns_left, out + 16 * i, odd ? other : low, odd ? high : other);
    }
  }
}

// The same for a warp's 16 rows from `at` on.
template <class T, int kWidth>
LEVATTN_INLINE void store_rows(const Array& array, Origin at, Fragment<kWidth>& rows, float factor,
                               int first_column = 0) {
  store_two_rows<T>(array, {at.own_row(0), at.own_row(1)}, rows, factor, first_column);
}

template <int kWidth>
LEVATTN_INLINE void store_two_float_rows(const Array& array, const Origin (&at)[2],
                                         Fragment<kWidth>& rows, float factor,
                                         int first_column = 0) {
  LEVATTN_UNROLLED(r, 2) {
    const int columns_left = at[r].position < array.length ? array.size - first_column : 0;
    float* out = array.row<float>(at[r]) + first_column;
    const int64_t row =
        (int64_t{at[r].batch} * array.length + at[r].position) * array.heads + at[r].head;
    // In two steps, since the power itself may lie outside float32's range.
    const int exponent = array.exponents && columns_left > 0 ? array.exponents[row] : 0;
    const float first = two_to(exponent >> 1), second = two_to(exponent - (exponent >> 1));
    LEVATTN_UNROLLED(i, kWidth / 8) {
      const auto scaled = [&](int c) { return rows(r, c) * factor * first * second; };
      const float2 pair{scaled(2 * i), scaled(2 * i + 1)};
      if (8 * i < columns_left) *reinterpret_cast<float2*>(out + fragment_column(2 * i)) = pair;
    }
  }
}

template <int kWidth>
LEVATTN_INLINE void store_floats(const Array& array, Origin at, Fragment<kWidth>& rows,
                                 float factor, int first_column = 0) {
  store_two_float_rows(array, {at.own_row(0), at.own_row(1)}, rows, factor, first_column);
}

// In the array's own dtype.
template <class T, int kWidth>
LEVATTN_INLINE void store_gradient(const Array& array, const Origin (&at)[2],
                                   Fragment<kWidth>& rows, float factor, int first_column = 0) {
  if (array.floats) {
    store_two_float_rows(array, at, rows, factor, first_column);
  } else {
    store_two_rows<T>(array, at, rows, factor, first_column);
  }
}

template <class T, int kWidth>
LEVATTN_INLINE void store_gradient(const Array& array, Origin at, Fragment<kWidth>& rows,
                                   float factor, int first_column = 0) {
  store_gradient<T>(array, {at.own_row(0), at.own_row(1)}, rows, factor, first_column);
}

}  // namespace levattn::cuda
