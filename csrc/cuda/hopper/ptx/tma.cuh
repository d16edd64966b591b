// Bulk copies between global and shared memory. One thread issues each.
//
// A tile may reach past any edge of its array: loads give zeros there and stores are dropped. That
// is all that awkward lengths and head sizes need.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "cuda/hopper/ptx/barrier.cuh"
#include "cuda/primitives/array.cuh"

namespace levattn::cuda::hopper {

// The first copy through a map would otherwise wait for the map itself, which shows in small calls.
template <class... Maps>
LEVATTN_INLINE void prefetch_maps(const Maps&... maps) {
  for (const CUtensorMap* map : {&maps...}) asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// The caller has told `done` to expect the bytes. A map with a smaller box fills from `row` on.
template <class TileType>
LEVATTN_INLINE void load_expected_tile(TileType& tile, const CUtensorMap& map, Origin at,
                                       Barrier& done, int row = 0) {
  LEVATTN_UNROLLED(panel, TileType::kPanels) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile.address(panel, row)),
        "l"(&map), "r"(TileType::first_column() + panel * kPanelColumns), "r"(at.head),
        "r"(at.position), "r"(at.batch), "r"(done.address())
        : "memory");
  }
}

template <class TileType>
LEVATTN_INLINE void load_tile(TileType& tile, const CUtensorMap& map, Origin at, Barrier& done,
                              int other_bytes = 0) {
  done.arrive_expecting(TileType::kBytes + other_bytes);
  load_expected_tile(tile, map, at, done);
}

// Brings a tile into L2 while its place in shared memory is still in use.
template <class TileType>
LEVATTN_INLINE void prefetch_tile(const CUtensorMap& map, Origin at) {
  LEVATTN_UNROLLED(panel, TileType::kPanels) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(TileType::first_column() + panel * kPanelColumns), "r"(at.head),
                 "r"(at.position), "r"(at.batch));
  }
}

LEVATTN_INLINE void store_panel(const CUtensorMap& map, Origin at, int panel, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(panel * kPanelColumns), "r"(at.head), "r"(at.position), "r"(at.batch), "r"(source)
      : "memory");
}

// The caller has told `done` to expect the bytes.
LEVATTN_INLINE void load_bytes(void* target, const void* source, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

LEVATTN_INLINE void store_bytes(void* target, const void* source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

LEVATTN_INLINE void add_floats(void* target, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

LEVATTN_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// After this, the shared memory that this thread's committed stores read may be overwritten.
LEVATTN_INLINE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

LEVATTN_INLINE void wait_stores_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace levattn::cuda::hopper
