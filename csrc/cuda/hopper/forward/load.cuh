// The two warps that feed the forward kernel. They are apart so that the next item's queries are on
// their way while this one's keys still stream.
#pragma once

#include "cuda/hopper/forward/layout.cuh"

namespace levattn::cuda::hopper::forward_pass {

// Copies the item's spans to `spans`, and finds the keys that it needs.
template <class Tiles, class Variant>
LEVATTN_INLINE Item describe_item(const Params& p, int index, Span* spans) {
  const Shape& shape = p.call.shape;
  const auto [head_set, rank] = p.order.item(index >> p.part_bits);
  const int sets_per_row = shape.heads >> p.head_bits, positions = Tiles::kRows >> p.head_bits;
  // Rows of the batch that share a bias go side by side, to share its reads in L2.
  const int sharers = Variant::kGeneral ? p.call.bias.examples_per_entry : 1;
  const int own_set = head_set / sharers;
  // Under a causal mask the last queries have the most work, so they go first.
  const Origin at{own_set / sets_per_row * sharers + head_set % sharers,
                  (p.order.tiles - 1 - rank) * positions, own_set % sets_per_row << p.head_bits};

  const bool is_planned = p.call.plan.rows;
  const RowPlan row = is_planned ? p.call.plan.rows[at.batch] : RowPlan{.key_end = shape.kv_len};
  const Span* all = p.call.plan.q_spans + int64_t{at.batch} * shape.q_len;
  const Hull keys = is_planned ? gather_spans(all, shape.q_len, at.position, positions, spans)
                               : Hull{0, shape.kv_len};
  // Rows past the end are never stored. Left empty, they would make their warps mask every tile.
#pragma unroll 1
  for (int i = lane_index(); i < positions; i += 32) {
    if (!is_planned) spans[i] = {0, shape.kv_len};
    if (at.position + i >= shape.q_len) spans[i] = {INT_MIN / 2, INT_MAX / 2};
  }
  const int step = Variant::kGeneral && p.call.query_lines.data ? kLineStep : 1;
  const Walk whole = p.lists.cover(row) ? Walk::listed(p.lists, at.batch, at.head, at.position)
                                        : Walk::over(keys, Tiles::kKeys, step);
  const int part = index & ((1 << p.part_bits) - 1);
  const Walk walk =
      whole.before(row.key_end, shape.kv_len, Tiles::kKeys).part(part, p.part_bits, Tiles::kKeys);
  return {{at.batch << p.part_bits | part, at.position, at.head},
          row.scattered && any_stray<true>(p.call, at.batch, at.position, positions),
          walk.or_before_row(Tiles::kKeys)};
}

// `describe(index, spans)` gives an item with no keys once the work is out.
template <class Tiles, class Describe>
LEVATTN_INLINE void schedule_and_load_queries(const Params& p, Shared<Tiles>& shared,
                                              Describe describe) {
  Cursor<Shared<Tiles>::kItemSlots> item_at;
  Cursor<Tiles::kQSlots> q_at;
  for (;; item_at.advance(), q_at.advance()) {
    Barrier& described = shared.item_ring.claim(item_at);
    if (item_at.count() == p.queue.dealt) await_previous_kernel();  // which clears the queue
    const Item item =
        describe(p.queue.claim(item_at.count(), shared.mailbox), shared.spans[item_at.slot()]);
    const bool done = item.keys.count == 0;
    __syncwarp();
    if (elect_one()) {
      shared.items[item_at.slot()] = item;
      described.arrive();
      if (!done) prefetch_tile<typename Shared<Tiles>::Q>(p.q, p.input(item.queries));
    }
    if (done) return;
    Barrier& loaded = shared.q_ring.claim(q_at);
    if (elect_one()) load_tile(shared.q[q_at.slot()], p.q, p.input(item.queries), loaded);
  }
}

// One thread runs this.
template <class Tiles, class Variant>
LEVATTN_INLINE void load_keys_and_values(const Params& p, Shared<Tiles>& shared) {
  const int group = p.call.shape.heads / p.call.shape.kv_heads;
  Cursor<Shared<Tiles>::kItemSlots> item_at;
  Cursor<Tiles::kKvSlots> at;
  for (;; item_at.advance()) {
    shared.item_ring.wait(item_at);
    const Item item = shared.items[item_at.slot()];
    shared.item_ring.release_alone(item_at);
    if (item.keys.count == 0) return;

    // Under a bias the nearest keys tend to have the largest logits. If they come first, the
    // softmax's shift seldom has to rise.
    const bool reversed = Variant::kGeneral || p.arrays.out_rest;
    const int count = item.keys.count, head = item.queries.head / group;
#pragma unroll 1
    for (int i = 0; i < count; ++i, at.advance()) {
      const Stop stop = item.keys.at(reversed ? count - 1 - i : i, Tiles::kKeys, p.lists);
      const Origin keys{p.input(item.queries).batch, stop.position, head};
      Barrier& loaded = shared.k_ring.claim(at);
      shared.stops[at.slot()] = stop;
      load_tile(shared.k[at.slot()], p.k, keys, loaded);
      load_tile(shared.v[at.slot()], p.v, keys, shared.v_ring.claim(at));
    }
  }
}

}  // namespace levattn::cuda::hopper::forward_pass
