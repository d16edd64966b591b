// The two warps that feed the split backward kernels: one loads an item's own tiles, one the rest.
#pragma once

#include "cuda/hopper/backward/split/layout.cuh"

namespace levattn::cuda::hopper::split {

template <class Pass>
LEVATTN_INLINE Item describe_item(const Params& p, int index) {
  const int group = p.call.shape.heads / p.call.shape.kv_heads, length = p.result.length;
  const auto [head_set, rank] = p.order.item(index >> p.part_bits);
  // Under a causal mask the last queries and the first keys have the most work, so they go first.
  const int tile = Pass::kOwnsQueries ? p.order.tiles - 1 - rank : rank;
  const int head = head_set * p.extent.heads;
  const Origin own{head / p.result.heads, tile * p.extent.positions, head % p.result.heads};
  const Span* spans = Pass::kOwnsQueries ? p.call.plan.q_spans : p.call.plan.kv_spans;
  const Hull hull =
      gather_spans(spans + int64_t{own.batch} * length, length, own.position, p.extent.positions);
  const RowPlan row = p.call.plan.rows[own.batch];
  const int key_end = row.key_end;
  const int query_head = Pass::kOwnsQueries ? own.head : own.head * group;

  constexpr int kStatsBlock = 16;
  const Walk walk = p.lists.cover(row) ? Walk::listed(p.lists, own.batch, query_head, own.position)
                                       : Walk::over(hull, Pass::kStreamed, kStatsBlock);
  if (!Pass::kOwnsQueries) {
    return {own, query_head, group, {key_end - own.position}, walk.at_least_one()};
  }
  const int part = index & ((1 << p.part_bits) - 1);
  const Walk keys = walk.before(key_end, p.call.shape.kv_len, Pass::kStreamed)
                        .part(part, p.part_bits, Pass::kStreamed);
  return {own, own.head / group, 1, {.part = part}, keys.or_before_row(Pass::kStreamed)};
}

// One thread runs this. A copy takes one warpgroup's rows.
template <class Pass>
LEVATTN_INLINE void load_own(const Params& p, Shared<Pass>& shared, Origin first, Cursor<1> place) {
  using Qk = typename Shared<Pass>::OwnQk;
  using Values = typename Shared<Pass>::OwnValues;
#pragma unroll 1
  for (int row = 0; row < Pass::kRows; row += kWarpgroupRows) {
    const Origin at = p.extent.row(first, row);
    if (Pass::kOwnsQueries) prefetch_tile<Values>(p.out, at);  // for the stats
    if (Pass::kOwnsQueries && p.arrays.out_rest) prefetch_tile<Values>(p.out_rest, at);
    prefetch_tile<Values>(p.own_values, at);
    prefetch_tile<Qk>(p.own_qk, at);
  }
  Barrier& loaded = shared.own_ring.claim(place);
  loaded.arrive_expecting(Qk::kBytes + Values::kBytes);
#pragma unroll 1
  for (int row = 0; row < Pass::kRows; row += kWarpgroupRows) {
    load_expected_tile(shared.own_qk, p.own_qk, p.extent.row(first, row), loaded, row);
    load_expected_tile(shared.own_values, p.own_values, p.extent.row(first, row), loaded, row);
  }
}

template <class Pass>
LEVATTN_INLINE void schedule_and_load_own(const Params& p, Shared<Pass>& shared) {
  using Memory = Shared<Pass>;
  Cursor<Memory::kItemSlots> item_at;
  Cursor<1> own_at;
  for (;; item_at.advance(), own_at.advance()) {
    Barrier& described = shared.item_ring.claim(item_at);
    const int index = p.queue.claim(item_at.count(), shared.mailbox);
    const bool done = index >= p.order.count() << p.part_bits;
    const Item item = done ? Item{} : describe_item<Pass>(p, index);
    if (elect_one()) {
      shared.items[item_at.slot()] = item;
      described.arrive();
    }
    if (done) return;
    if (elect_one()) load_own(p, shared, item.own, own_at);
    __syncwarp();
  }
}

template <bool kValues, class Pass>
LEVATTN_INLINE void load_streamed(const Params& p, Shared<Pass>& shared, uint32_t step, Origin at) {
  constexpr bool kWithStats = !Pass::kOwnsQueries && !kValues;
  const auto place = shared.template place<kValues>(step);
  auto& stats = shared.stats[place.slot()];
  Barrier& loaded = shared.ring.claim(place);
  load_tile(shared.template streamed<kValues>(step), kValues ? p.streamed_values : p.streamed_qk,
            at, loaded, kWithStats ? sizeof(stats) : 0);
  if (kWithStats) load_stats(stats, p.arrays.stats, p.call.shape, at, loaded);
}

// One thread runs this. The loads are in the order in which their slots come free.
template <class Pass>
LEVATTN_INLINE void stream(const Params& p, Shared<Pass>& shared) {
  uint32_t step = 0;
  for (Cursor<Shared<Pass>::kItemSlots> item_at;; item_at.advance()) {
    shared.item_ring.wait(item_at);
    const Item item = shared.items[item_at.slot()];
    if (item.heads == 0) return;
    const int steps = item.tiles.count * item.heads;
#pragma unroll 1
    for (int i = 0; i < steps; ++i, ++step) {
      // The next item is claimed just in time, so that items start in the order of the queue.
      // Neighbours then stream the same tiles at the same time, and share them in L2.
      if (i == max(steps - 2, 0)) shared.item_ring.release_alone(item_at);
      const Origin at{item.own.batch, item.template at<Pass>(i / item.heads, p.lists).position,
                      item.first_head + i % item.heads};
      load_streamed<Pass::kOwnsQueries>(p, shared, step, at);
      load_streamed<!Pass::kOwnsQueries>(p, shared, step, at);
    }
  }
}

}  // namespace levattn::cuda::hopper::split
