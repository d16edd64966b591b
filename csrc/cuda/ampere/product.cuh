// Matrix products with `mma.sync`. A warp holds `kStack` fragments of 16 rows, which share each
// load of the right operand.
#pragma once

#include "cuda/primitives/tile.cuh"

namespace levattn::cuda::ampere {

// 16 x 16 values, in the registers that `mma.sync` takes.
struct Operand {
  uint32_t x[4];
};

template <bool kTransposed>
LEVATTN_INLINE Operand load_operand(uint32_t lane_address) {
  Operand m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x[0]), "=r"(m.x[1]), "=r"(m.x[2]), "=r"(m.x[3])
                 : "r"(lane_address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x[0]), "=r"(m.x[1]), "=r"(m.x[2]), "=r"(m.x[3])
                 : "r"(lane_address));
  }
  return m;
}

// 16 x 16 values of a fragment in shared memory, as the four quarters that `ldmatrix` transposes.
struct alignas(16) Square {
  uint32_t quarters[4][32];

  // Transposing a square also swaps its second and third quarters.
  LEVATTN_INLINE void store(const uint32_t* packed) {
    LEVATTN_UNROLLED(i, 4) quarters[i % 2 * 2 + i / 2][lane_index()] = packed[i];
  }
  LEVATTN_INLINE Operand as_stored() const {
    const int lane = lane_index();
    return {{quarters[0][lane], quarters[2][lane], quarters[1][lane], quarters[3][lane]}};
  }
  LEVATTN_INLINE Operand transposed() const {
    return load_operand<true>(shared_address(quarters) + 16 * lane_index());
  }
};

enum class Role {
  kLeft,
  kRightRows,     // the sum runs along its rows, as in q . k^T
  kRightColumns,  // the sum runs down its columns, as in p . v
};

// Reads a Tile from `first_row` on as operands.
template <Role kRole, class TileType>
class Operands {
 public:
  LEVATTN_INLINE explicit Operands(const TileType& tile, int first_row = 0) {
    // Each eight lanes name the rows of one 8 x 8 quarter.
    const int lane = lane_index(), near = lane / 8 % 2, far = lane / 16;
    const bool across_first = kRole == Role::kRightRows;
    const int row = first_row + lane % 8 + 8 * (across_first ? far : near);
    address_ = tile.address(0, row) + 16 * ((across_first ? near : far) ^ lane % 8);
  }

  // The position is in units of 16.
  LEVATTN_INLINE Operand at(int row, int column) const {
    return load_operand<kRole == Role::kRightColumns>((address_ ^ column % 4 * 32) +
                                                      column / 4 * TileType::kPanelBytes +
                                                      row * 16 * kPanelRowBytes);
  }

 private:
  uint32_t address_;
};

// Adds a product to 16 columns of a fragment.
template <class T>
LEVATTN_INLINE void multiply_add(float* sum, const uint32_t* left, const Operand& right) {
#define LEVATTN_MMA(type)                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right.x[2 * half]), \
        "r"(right.x[2 * half + 1]))
  LEVATTN_UNROLLED(half, 2) {
    float* d = sum + 4 * half;
    if constexpr (std::is_same_v<T, __half>) {
      LEVATTN_MMA("f16");
    } else {
      LEVATTN_MMA("bf16");
    }
  }
#undef LEVATTN_MMA
}

// out = left . right^T, such as q . k^T. `left` has the `at` of Operands.
template <class T, int kStack, class Left, class Right>
LEVATTN_INLINE void dots(Fragment<Right::kRows> (&out)[kStack], const Left& left,
                         const Right& right) {
  const Operands<Role::kRightRows, Right> operands(right);
  LEVATTN_UNROLLED(m, kStack) out[m].clear();
  LEVATTN_UNROLLED(k, Right::kColumns / 16) {
    Operand a[kStack];
    LEVATTN_UNROLLED(m, kStack) a[m] = left.at(m, k);
    LEVATTN_UNROLLED(n, Right::kRows / 16) {
      const Operand b = operands.at(n, k);
      LEVATTN_UNROLLED(m, kStack) multiply_add<T>(out[m].x + 8 * n, a[m].x, b);
    }
  }
}

// sum += weights . right, such as p . v.
template <class T, int kStack, class Right>
LEVATTN_INLINE void add_weighted(Fragment<Right::kColumns> (&sum)[kStack],
                                 const PackedFragment<T, Right::kRows> (&weights)[kStack],
                                 const Right& right) {
  const Operands<Role::kRightColumns, Right> operands(right);
  LEVATTN_UNROLLED(k, Right::kRows / 16) LEVATTN_UNROLLED(n, Right::kColumns / 16) {
    const Operand b = operands.at(k, n);
    LEVATTN_UNROLLED(m, kStack) multiply_add<T>(sum[m].x + 8 * n, weights[m].x + 4 * k, b);
  }
}

// The same for 16 rows, with weights that have come through a Square.
template <class T, class Right>
LEVATTN_INLINE void add_weighted(Fragment<Right::kColumns> (&sum)[1], const Operand& weights,
                                 const Right& right) {
  const PackedFragment<T, 16> packed[1] = {
      {{weights.x[0], weights.x[1], weights.x[2], weights.x[3]}}};
  add_weighted(sum, packed, right);
}

template <class TileType>
LEVATTN_INLINE auto left_operands(const TileType& tile, int first_row) {
  return Operands<Role::kLeft, TileType>(tile, first_row);
}

}  // namespace levattn::cuda::ampere
