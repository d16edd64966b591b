// A warp's two products with a chunk of keys, which lies in shared memory with a row for each: the
// key, and then its value.
#pragma once

#include "call.h"
#include "cuda/ampere/product.cuh"
#include "cuda/attention/variants.cuh"

namespace levattn::cuda::ampere {

template <class Element, int kHeadSize>
struct Chunk {
  using Stored = Element;
  static constexpr int kSize = kHeadSize, kHalfBytes = kSize * sizeof(Element);
  static constexpr int kRowBytes = 2 * kHalfBytes;
  static constexpr int kKeys = kHalfBytes < 256 ? 32 : 16;  // at least 8 KB, to keep memory busy

  alignas(128) unsigned char bytes[kKeys * kRowBytes];

  // A row's pieces of 16 bytes are permuted within each 128, which spreads a column over the banks.
  // Padding would too, but copies to rows that are not aligned cost a twentieth of the bandwidth.
  static LEVATTN_INLINE uint32_t offset(uint32_t key, uint32_t piece) {
    return key * kRowBytes + piece / 8 * 128 + (piece ^ key) % 8 * 16;
  }
  LEVATTN_INLINE uint32_t address(int key, int piece) const {
    return shared_address(bytes) + offset(key, piece);
  }
  // The address that many keys and pieces on, in fewer instructions. `keys` shares no bit with the
  // first key's number, and `pieces` is a multiple of 8.
  static LEVATTN_INLINE uint32_t further(uint32_t address, int keys, int pieces) {
    return (address ^ keys % 8 * 16) + keys * kRowBytes + pieces * 16;
  }
  LEVATTN_INLINE const Element* at(int key, uint32_t column) const {
    constexpr int kEach = 16 / sizeof(Element);
    return reinterpret_cast<const Element*>(bytes + offset(key, column / kEach)) + column % kEach;
  }
};

// For queries in the cache's own 16-bit dtype.
template <class T, int kSize>
struct NarrowProducts {
  using Keys = Chunk<T, kSize>;
  using Query = T;
  using Weight = T;
  static constexpr int kKeys = Keys::kKeys;

  Operand q[kSize / 16];

  // `row` is null past the last query.
  LEVATTN_INLINE void load_query(int r, const T* row, int size) {
    LEVATTN_UNROLLED(i, kSize / 8) {
      const auto* pair = reinterpret_cast<const uint32_t*>(row) + 4 * i + lane_index() % 4;
      q[i / 2].x[i % 2 * 2 + r] = row && 8 * i < size ? __ldg(pair) : 0;
    }
  }

  LEVATTN_INLINE void dots(Fragment<kKeys>& scores, const Keys& keys) const {
    const int lane = lane_index();
    scores.clear();
    LEVATTN_UNROLLED(k, kSize / 16) LEVATTN_UNROLLED(n, kKeys / 16) {
      const uint32_t first = keys.address(lane % 8 + lane / 16 * 8, 2 * (k % 4) + lane / 8 % 2);
      const auto right = load_operand<false>(first + Keys::offset(16 * n, k / 4 * 8));
      multiply_add<T>(scores.x + 8 * n, q[k].x, right);
    }
  }

  static LEVATTN_INLINE void add_weighted(Fragment<kSize>& out,
                                          const PackedFragment<T, kKeys>& weights,
                                          const Keys& keys) {
    const int lane = lane_index();
    LEVATTN_UNROLLED(k, kKeys / 16) LEVATTN_UNROLLED(n, kSize / 16) {
      const uint32_t first = keys.address(lane % 16, kSize / 8 + 2 * (n % 4) + lane / 16);
      const auto right = load_operand<true>(first + Keys::offset(16 * k, n / 4 * 8));
      multiply_add<T>(out.x + 8 * n, weights.x + 4 * k, right);
    }
  }
};

// For float32 queries on any cache, in TF32. The instruction sums over the indices t and t + 4 of
// each lane t. The order of a sum is free, so a lane gives it the neighbours 2t and 2t + 1 instead.
template <class Element, int kSize>
struct WideProducts {
  using Keys = Chunk<Element, kSize>;
  using Query = float;
  using Weight = __half;  // as precise as TF32
  static constexpr int kKeys = Keys::kKeys;

  uint32_t q[kSize / 8][4];

  LEVATTN_INLINE void load_query(int r, const float* row, int size) {
    LEVATTN_UNROLLED(i, kSize / 8) {
      const auto* pair = reinterpret_cast<const float2*>(row) + 4 * i + lane_index() % 4;
      const float2 x = row && 8 * i < size ? __ldg(pair) : float2{};
      q[i][r] = to_tf32(x.x), q[i][r + 2] = to_tf32(x.y);
    }
  }

  LEVATTN_INLINE void dots(Fragment<kKeys>& scores, const Keys& keys) const {
    scores.clear();
    LEVATTN_UNROLLED(k, kSize / 8) LEVATTN_UNROLLED(n, kKeys / 8) {
      const Element* pair = keys.at(8 * n + fragment_row(0), 8 * k + fragment_column(0));
      multiply_add(scores.x + 4 * n, q[k], pair[0], pair[1]);
    }
  }

  static LEVATTN_INLINE void add_weighted(Fragment<kSize>& out,
                                          const PackedFragment<Weight, kKeys>& weights,
                                          const Keys& keys) {
    LEVATTN_UNROLLED(k, kKeys / 8) {
      const float2 upper = unpack_pair<Weight>(weights.x[2 * k]);
      const float2 lower = unpack_pair<Weight>(weights.x[2 * k + 1]);
      const uint32_t left[4] = {__float_as_uint(upper.x), __float_as_uint(lower.x),
                                __float_as_uint(upper.y), __float_as_uint(lower.y)};
      const int key = 8 * k + fragment_column(0);
      LEVATTN_UNROLLED(n, kSize / 8) {
        const int column = kSize + 8 * n + fragment_row(0);
        multiply_add(out.x + 4 * n, left, *keys.at(key, column), *keys.at(key + 1, column));
      }
    }
  }

 private:
  template <class T>
  static LEVATTN_INLINE uint32_t to_tf32(T x) {
    uint32_t bits = __float_as_uint(static_cast<float>(x));
    if constexpr (sizeof(T) == 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
  }

  static LEVATTN_INLINE void multiply_add(float* d, const uint32_t (&left)[4], Element first,
                                          Element second) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(to_tf32(first)),
          "r"(to_tf32(second)));
  }
};

// Calls `use(std::type_identity<Products>)` for the least size that holds these heads.
template <template <class, int> class Products, class Element, class Use>
void with_sized_products(int size, Use use) {
  with_size(size, [&](auto least) { use(std::type_identity<Products<Element, least>>{}); });
}

// The same for queries and keys of one dtype.
template <class Use>
void with_products(Dtype dtype, int size, Use use) {
  if (dtype == Dtype::kBfloat16) with_sized_products<NarrowProducts, __nv_bfloat16>(size, use);
  if (dtype == Dtype::kFloat16) with_sized_products<NarrowProducts, __half>(size, use);
  if (dtype == Dtype::kFloat32) with_sized_products<WideProducts, float>(size, use);
}

}  // namespace levattn::cuda::ampere
