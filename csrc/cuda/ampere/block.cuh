// What the Ampere kernels have in common: one block for each tile of rows, whose threads all load
// and all compute.
#pragma once

#include "cuda/attention/variants.cuh"
#include "cuda/primitives/array.cuh"
#include "cuda/primitives/host.cuh"
#include "cuda/primitives/section_order.h"
#include "cuda/primitives/tile.cuh"

namespace levattn::cuda::ampere {

// The least that any of these GPUs gives a block: sm_86, sm_89 and sm_120.
inline constexpr int kMaxSharedBytes = 99 * 1024;

// On sm_90 the address comes from a special register. Without the shuffle ptxas reads that again
// inside the loops, where it queues behind `ldmatrix`.
template <class Shared>
LEVATTN_INLINE Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
}

template <class Shared, class Params>
void launch_blocks(void (*kernel)(Params), int threads, const Params& params, Stream stream,
                   int part_bits = 0) {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  stream.launch(kernel, {params.order.count() << part_bits, threads, sizeof(Shared)}, params);
}

// For blocks that own a tile of queries.
inline SectionOrder query_order(const Shape& s, int rows) {
  return SectionOrder::within_cache(int64_t{s.batch} * s.heads, ceil_div(s.q_len, rows),
                                    s.heads / s.kv_heads,
                                    int64_t{s.kv_len} * (s.head_size + s.value_size) * 2);
}

// Under a causal mask the last queries have the most work, so they go first.
LEVATTN_INLINE Origin own_queries(const SectionOrder& order, int index, int heads, int rows) {
  const auto [head_set, rank] = order.item(index);
  return {head_set / heads, (order.tiles - 1 - rank) * rows, head_set % heads};
}

// Starts a copy of 16 bytes, or fills them with zeros.
LEVATTN_INLINE void copy_chunk(uint32_t target, const void* source, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(real ? 16 : 0)
               : "memory");
}

// Starts loading a tile, with zeros past the array's size and from position `end` on. `kThreads`
// adjacent threads call it.
template <int kThreads, class TileType>
LEVATTN_INLINE void load_tile(TileType& tile, const Array& array, Origin at, int end,
                              uint32_t thread = threadIdx.x) {
  constexpr int kChunks = TileType::kColumns / 8, kRowsAtOnce = kThreads / kChunks;
  const int row = thread % kThreads / kChunks, chunk = thread % kChunks;
  const int rows_left = 8 * chunk < array.size ? end - at.position - row : 0;
  const uint16_t* source = array.row({at.batch, at.position + row, at.head}) + 8 * chunk;
  LEVATTN_UNROLLED(i, TileType::kRows / kRowsAtOnce) {
    const int down = i * kRowsAtOnce, swizzled = (chunk ^ (row + down)) % 8;
    copy_chunk(tile.address(chunk / 8, row + down) + 16 * swizzled, source, down < rows_left);
    source += kRowsAtOnce * array.row_stride();
  }
}

template <int kThreads, class TileType>
LEVATTN_INLINE void load_tile(TileType& tile, const Array& array, Origin at) {
  load_tile<kThreads>(tile, array, at, array.length);
}

// The same for one row of a tile, which a quad loads.
template <class TileType>
LEVATTN_INLINE void load_row(TileType& tile, int row, const Array& array, Origin at) {
  LEVATTN_UNROLLED(i, TileType::kColumns / 32) {
    const int chunk = 4 * i + lane_index() % 4;
    copy_chunk(tile.address(chunk / 8, row) + 16 * ((chunk ^ row) % 8), array.row(at) + 8 * chunk,
               at.position < array.length && 8 * chunk < array.size);
  }
}

// After this all loads so far are visible, and no warp still reads what the next ones overwrite.
LEVATTN_INLINE void await_loads() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

}  // namespace levattn::cuda::ampere
