// Loads square tiles of strays a row at a time. A tile's queries run over the heads of a group
// first, and each warp has a strip of them. The blocks of a batch row take its items in turn.
#pragma once

#include "cuda/ampere/block.cuh"
#include "cuda/ampere/product.cuh"
#include "cuda/attention/key_parts.h"
#include "cuda/strays/row.cuh"

namespace levattn::cuda::strays {

template <int kSize>
struct SquareTiles {
  static constexpr int kWarps = kSize <= 128 ? 4 : 2, kSide = kWarps * kWarpRows;
  static constexpr int kStep = 32;  // keys in one product, which leaves registers for the sums
  using Strip = Tile<kWarpRows, kSize>;
  using Keys = Tile<kStep, kSize>[kSide / kStep];

  const Call& call;
  const int batch, kv_head;
  const Row& tokens;
  const int warp = warp_index(), group = call.shape.heads / call.shape.kv_heads;

  // A thread's two rows.
  struct Rows {
    Origin at[2];
    RowMask mask;

    LEVATTN_INLINE QueryPlace place() const {
      return {at[0].batch, {at[0].head, at[1].head}, {at[0].position, at[1].position}};
    }
    LEVATTN_INLINE void load(Strip& strip, const Array& array) const {
      LEVATTN_UNROLLED(r, 2) ampere::load_row(strip, fragment_row(r), array, at[r]);
    }
  };

  LEVATTN_INLINE Rows rows_from(int first_row) const {
    Rows rows{};
    LEVATTN_UNROLLED(r, 2) {
      const int row = first_row + warp * kWarpRows + fragment_row(r);
      const auto [position, keys] = tokens.query(row / group);
      rows.at[r] = {batch, position, kv_head * group + row % group};
      rows.mask.span[r] = keys;
    }
    return rows;
  }

  // The keys that a tile's rows see.
  LEVATTN_INLINE Hull seen_from(int first_row) const {
    const Span queries{first_row / group, ceil_div(first_row + kSide, group)};
    return tokens.meeting(queries, {0, INT_MAX}).keys;
  }

  LEVATTN_INLINE Origin own_key(int first_key, int r, int end = INT_MAX) const {
    const int key = first_key + warp * kWarpRows + fragment_row(r);
    return {batch, tokens.key_position(key < end ? key : INT_MAX), kv_head};
  }

  // Those from `end` on may hold NaN, and load as zeros.
  LEVATTN_INLINE void load_keys(Keys& k, Keys& v, const Array& all_k, const Array& all_v,
                                int first_key, int end) const {
    LEVATTN_UNROLLED(r, 2) {
      const Origin at = own_key(first_key, r, end);
      const int key = warp * kWarpRows + fragment_row(r);
      ampere::load_row(k[key / kStep], key % kStep, all_k, at);
      ampere::load_row(v[key / kStep], key % kStep, all_v, at);
    }
  }
};

// Scaled float32 needs the general level, and comes as float16.
template <class T>
using Options =
    Regular<WithShifts<Variant<T, std::is_same_v<T, __half> ? Level::kGeneral : Level::kExtras>>>;

// Calls `use(size, variant)` for the instance that serves the call.
template <class Use>
void with_instance(const Call& call, Use use) {
  with_element<Level::kPlain>(call, [&]<class Plain>(Plain) {
    with_size(call.shape, [&](auto size) { use(size, Options<typename Plain::T>{}); });
  });
}

// Only the device knows how many items there are.
inline int blocks_for_each_row(const Shape& s) { return ceil_div(4 * kLargeGpu, s.batch); }

}  // namespace levattn::cuda::strays
