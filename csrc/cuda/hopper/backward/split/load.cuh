// The warps that feed the split backward kernels. Each streamed operand has its own, because the
// two are given back at different times and there is no room to load far ahead.
#pragma once

#include "cuda/hopper/backward/split/layout.cuh"

namespace levattn::cuda::hopper::split {

template <class Pass, class Variant>
LEVATTN_INLINE Item describe_item(const Params& p, int index) {
  const int group = p.call.shape.heads / p.call.shape.kv_heads, length = p.result.length;
  const auto [head_set, rank] = p.order.item(index);
  // Under a causal mask the last queries and the first keys have the most work, so they go first.
  const int tile = Pass::kOwnsQueries ? p.order.tiles - 1 - rank : rank;
  const Origin own{head_set / p.result.heads, tile * Pass::kRows, head_set % p.result.heads};
  const Span* spans = Pass::kOwnsQueries ? p.call.plan.q_spans : p.call.plan.kv_spans;
  const Hull hull =
      gather_spans(spans + int64_t{own.batch} * length, length, own.position, Pass::kRows);
  const int key_end = p.call.plan.rows[own.batch].key_end;
  const int query_head = Pass::kOwnsQueries ? own.head : own.head * group;

  const Walk walk = (Variant::kGeneral && p.call.mask.data
                         ? Walk::listed(p.lists, own.batch, query_head, own.position)
                         : Walk::over(hull, Pass::kStreamed, 16))  // the stats come in blocks of 16
                        .at_least_one();
  if (!Pass::kOwnsQueries) return {own, query_head, group, key_end - own.position, walk};
  return {own, own.head / group, 1, 0, walk.before(key_end, p.call.shape.kv_len, Pass::kStreamed)};
}

template <class Pass, class Variant>
LEVATTN_INLINE void schedule_and_load_own(const Params& p, Shared<Pass>& shared) {
  using Memory = Shared<Pass>;
  Cursor<Memory::kItemSlots> item_at;
  Cursor<1> own_at;
  for (;; item_at.advance(), own_at.advance()) {
    Barrier& described = shared.item_ring.claim(item_at);
    const int index = claim_item(p.queue);
    const bool done = index >= p.order.count();
    const Item item = done ? Item{} : describe_item<Pass, Variant>(p, index);
    if (elect_one()) {
      shared.items[item_at.slot()] = item;
      described.arrive();
    }
    if (done) return;
    if (elect_one()) {
      prefetch_tile<typename Memory::OwnQk>(p.own_qk, item.own);
      prefetch_tile<typename Memory::OwnValues>(p.own_values, item.own);
    }
    Barrier& loaded = shared.own_ring.claim(own_at);
    if (elect_one()) {
      load_tile(shared.own_qk, p.own_qk, item.own, loaded, Memory::OwnValues::kBytes);
      load_expected_tile(shared.own_values, p.own_values, item.own, loaded);
    }
  }
}

// One thread runs this.
template <bool kWithStats, class Variant, class Pass, class TileType, int kSlots>
LEVATTN_INLINE void stream(const Params& p, Shared<Pass>& shared, const CUtensorMap& map,
                           TileType (&tiles)[kSlots], Ring<kSlots>& ring) {
  Cursor<kSlots> at;
  for (Cursor<Shared<Pass>::kItemSlots> item_at;; item_at.advance()) {
    shared.item_ring.wait(item_at);
    const Item item = shared.items[item_at.slot()];
    if (item.heads == 0) return;
    const int steps = item.tiles.count * item.heads;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      // The next item is claimed just in time, so that items start in the order of the queue.
      // Neighbours then stream the same tiles at the same time, and share them in L2.
      if (step == max(steps - 2, 0)) shared.item_ring.release_alone(item_at);
      const Origin origin{item.own.batch,
                          item.template at<Pass, Variant>(step / item.heads).position,
                          item.first_head + step % item.heads};
      auto& stats = shared.stats[at.slot()];
      // The pass over keys holds its tiles for so long that they would come late from memory.
      if (!Pass::kOwnsQueries) prefetch_tile<TileType>(map, origin);
      Barrier& loaded = ring.claim(at);
      load_tile(tiles[at.slot()], map, origin, loaded, kWithStats ? sizeof(stats) : 0);
      if (kWithStats) load_stats(stats, p.stats, p.call.shape, origin, loaded);
    }
  }
}

}  // namespace levattn::cuda::hopper::split
