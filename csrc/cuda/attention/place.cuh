// Where a thread's part of a tile of scores lies in the call. The rows are queries and the columns
// keys, or the other way round.
#pragma once

#include "call.h"
#include "cuda/primitives/array.cuh"

namespace levattn::cuda {

// Only the rarer options need it, so stages take a function that gives it. Then it holds no
// registers in a call that has none of them.
template <bool kQueriesFirst>
struct Place {
  static constexpr bool kRowsAreQueries = kQueriesFirst;
  int batch, head[2], row[2];

  // In a tile of one head, a thread's second row is 8 after its first.
  static LEVATTN_INLINE Place of(int batch, int head, int row) {
    return {batch, {head, head}, {row, row + 8}};
  }

  LEVATTN_INLINE int query(int r, int column) const { return kRowsAreQueries ? row[r] : column; }
  LEVATTN_INLINE int key(int r, int column) const { return kRowsAreQueries ? column : row[r]; }
  LEVATTN_INLINE int64_t head_index(const Shape& shape, int r) const {
    return int64_t{batch} * shape.heads + head[r];
  }

  // Calls `use(r, c, value)` with the array's element for each score of the tile. Past an edge of
  // the array, where the spans hide the score anyway, it reads the edge.
  template <class Element, int kWidth, class Stored, class Use>
  LEVATTN_INLINE void gather(const Dense<Stored>& array, const Shape& shape, int first_column,
                             Use use) const {
    const uint32_t last_row = (kRowsAreQueries ? shape.q_len : shape.kv_len) - 1;
    const uint32_t last_column = (kRowsAreQueries ? shape.kv_len : shape.q_len) - 1;
    const uint32_t down = kRowsAreQueries ? array.query_stride : array.key_stride;
    const uint32_t across =
        sizeof(Element) * (kRowsAreQueries ? array.key_stride : array.query_stride);
    const char* rows[2];
    LEVATTN_UNROLLED(r, 2) {
      const int64_t start =
          array.offset(batch, head[r]) + uint64_t{min(uint32_t(row[r]), last_row)} * down;
      rows[r] =
          static_cast<const char*>(static_cast<const void*>(array.data)) + start * sizeof(Element);
    }
    if constexpr (kRowsAreQueries && sizeof(Element) > 1) {
      const bool is_inside = first_column >= 0 && first_column + kWidth <= shape.kv_len;
      if (is_inside && array.key_stride && (first_column | shape.kv_len) % 2 == 0) {
        return gather_pairs<Element, kWidth>(rows, first_column, use);
      }
    }
    LEVATTN_UNROLLED(c, Fragment<kWidth>::kColumns) {
      const uint32_t column = min(uint32_t(first_column + fragment_column(c)), last_column);
      LEVATTN_UNROLLED(r, 2) {
        use(r, c, __ldg(reinterpret_cast<const Element*>(rows[r] + uint64_t{column} * across)));
      }
    }
  }

  // Its usual case, in which a thread's neighbouring columns are one load.
  template <class Element, int kWidth, class Use>
  static LEVATTN_INLINE void gather_pairs(const char* const (&rows)[2], int first_column, Use use) {
    using Pair = std::conditional_t<sizeof(Element) == 2, uint32_t, uint2>;
    LEVATTN_UNROLLED(r, 2) {
      const Pair* own =
          reinterpret_cast<const Pair*>(rows[r]) + first_column / 2 + lane_index() % 4;
      LEVATTN_UNROLLED(i, kWidth / 8) {
        const Pair pair = __ldg(own + 4 * i);
        Element values[2];
        memcpy(values, &pair, sizeof(pair));
        LEVATTN_UNROLLED(c, 2) use(r, 2 * i + c, values[c]);
      }
    }
  }

  // The same from `Call::query_lines` or `key_lines`. The first column is a multiple of kLineStep.
  template <class Element, int kWidth, class Use>
  LEVATTN_INLINE void read_lines(const Dense<const void>& lines, const Shape& shape,
                                 int first_column, Use use) const {
    struct alignas(16) Eight {
      Element x[8];
    };
    const int last_row = (kRowsAreQueries ? shape.q_len : shape.kv_len) - 1;
    LEVATTN_UNROLLED(r, 2) {
      const int64_t start = lines.offset(batch, head[r], min(row[r], last_row)) + first_column;
      const Eight* own = static_cast<const Eight*>(lines.data) + start / 8 + lane_index() % 4;
      LEVATTN_UNROLLED(i, kWidth / kLineStep) {
        const Eight values = own[4 * i];
        LEVATTN_UNROLLED(c, 8) use(r, 8 * i + c, values.x[c]);
      }
    }
  }

  // The dense mask's bit for each of this thread's columns. The first is a multiple of 16.
  template <int kWidth>
  LEVATTN_INLINE void read_bits(const Call& call, int first_column, uint32_t (&visible)[2]) const {
    const auto& bits = kRowsAreQueries ? call.query_bits : call.key_bits;
    const int last_row = (kRowsAreQueries ? call.shape.q_len : call.shape.kv_len) - 1;
    const uint32_t last = (kRowsAreQueries ? call.shape.kv_len : call.shape.q_len) - 1;
    const auto word = [&](uint32_t column) {
      return (min(column, last) / 128 * 4 + lane_index() % 4) * bits.key_stride;
    };
    LEVATTN_UNROLLED(r, 2) {
      const uint32_t* line = bits.row(batch, head[r], min(row[r], last_row));
      const uint32_t low = __ldg(line + word(first_column));
      // Tiles whose width divides 128 never straddle two words.
      const uint32_t high = 128 % kWidth ? __ldg(line + word(first_column + 128)) : 0;
      visible[r] = __funnelshift_r(low, high, first_column / 4);
    }
  }

  // Adds a tile of keys' rows to `BackwardArrays::bias_sums`, in no fixed order. It needs sm_90.
  template <int kWidth>
  LEVATTN_INLINE void add_to_lines(const Dense<float>& sums, const Shape& shape, int first_column,
                                   Fragment<kWidth>& x) const {
    LEVATTN_UNROLLED(r, 2) {
      if (row[r] >= shape.kv_len) continue;
      float* own = sums.row(batch, head[r], row[r]) + first_column + lane_index() % 4 * 4;
      LEVATTN_UNROLLED(i, kWidth / 16) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own + 16 * i),
                     "f"(x(r, 4 * i)), "f"(x(r, 4 * i + 1)), "f"(x(r, 4 * i + 2)),
                     "f"(x(r, 4 * i + 3)));
      }
    }
  }

  // Stores a tile of keys' rows in `BackwardArrays::d_bias`. Neighbouring lanes swap half of what
  // they hold, so that a quad writes a whole 32-byte sector.
  template <class T, int kWidth>
  LEVATTN_INLINE void store_transposed(const Dense<uint16_t>& array, const Shape& shape,
                                       int first_column, const PackedFragment<T, kWidth>& x) const {
    const int lane = fresh_thread_index() % 32, first = first_column + lane / 4;
    const bool odd = lane % 2;
    const int key = row[0] - lane / 4 + lane % 4 / 2 * 4 + odd * 8;
    const int left = key < shape.kv_len ? shape.q_len - first : 0;
    uint16_t* out = array.row(batch, head[0], first) + key;
    LEVATTN_UNROLLED(i, kWidth / 8) {
      const uint32_t low = transposed_square(x.x[2 * i]), high = transposed_square(x.x[2 * i + 1]);
      const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      store_before(8 * i, left, out, odd ? other : low, odd ? high : other);
      out += 8 * int64_t{array.query_stride};
    }
  }
};

using QueryPlace = Place<true>;
using KeyPlace = Place<false>;

}  // namespace levattn::cuda
