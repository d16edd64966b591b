// The order and size of the fused backward kernel's items. They depend on the documents' lengths,
// so each block derives them from the totals, and all get the same answer.
//
// A column is one key head of one batch row. Within a column, items go out by rising key tile and
// rising part. An item waits only for items before it in that order, which are already running, so
// the kernel cannot deadlock.
#pragma once

#include "cuda/hopper/backward/fused/layout.cuh"

namespace levattn::cuda::hopper::fused {

// Some columns, whose groups are all cut into the same number of parts.
struct Phase {
  int first_column, columns, parts, width;
};

struct Schedule {
  Phase bulk, tail;

  static LEVATTN_INLINE Schedule of(const Params& p) {
    const Shape& shape = p.call.shape;
    const int group = shape.heads / shape.kv_heads, columns = shape.batch * shape.kv_heads;
    const float tiles = p.work.totals->tiles;
    const float mean_steps = tiles * group / (static_cast<float>(shape.batch) * p.work.key_tiles);
    const float long_steps = p.work.totals->squared_tiles / tiles * group;

    // The longer items are, the later each starts after its neighbour. Past this length what they
    // share has left L2 by then.
    constexpr float kMostSteps = 200;
    int parts = 1;
    while (parts < group && (group % parts || mean_steps > kMostSteps * parts)) ++parts;

    // The last columns go one head at a time, so that no long item starts just before the end.
    // There are enough of them to keep the other blocks busy while the last long item runs.
    const float column_steps = mean_steps * p.work.key_tiles;
    const int tail = fminf(columns, ceilf(gridDim.x * long_steps / parts / column_steps));

    // Taking turns between columns spaces neighbours about this many steps apart, so that a share
    // seldom has to wait for the one before it.
    constexpr float kLagSteps = 2;
    const auto width = [&](int cut, int count) -> int {
      return fmaxf(1.f, fminf(count, rintf(kLagSteps * gridDim.x * cut / mean_steps)));
    };
    if (parts == group) return {{0, columns, parts, width(parts, columns * parts)}, {}};
    return {{0, columns - tail, parts, width(parts, (columns - tail) * parts)},
            {columns - tail, tail, group, width(group, tail * group)}};
  }

  // An item with no heads once the work is out.
  LEVATTN_INLINE Item item(const Params& p, int index) const {
    const int key_tiles = p.work.key_tiles, bulk_items = bulk.columns * bulk.parts * key_tiles;
    const Phase phase = index < bulk_items ? bulk : tail;
    if (index >= bulk_items) index -= bulk_items;
    const SectionOrder order{phase.columns * phase.parts, key_tiles, phase.width};
    if (index >= order.count()) return {};

    const Shape& shape = p.call.shape;
    const auto [lane, n] = order.item(index);
    const int column = phase.first_column + lane % phase.columns;
    Item item;
    item.batch = column / shape.kv_heads;
    item.key_head = column % shape.kv_heads;
    item.key_tile = n;
    item.part = lane / phase.columns;
    item.parts = phase.parts;
    item.heads = shape.heads / shape.kv_heads / phase.parts;
    item.first_head = (item.key_head * item.parts + item.part) * item.heads;
    const Span* visits = p.work.visits + int64_t{item.batch} * key_tiles + n;
    item.tiles = visits[0];
    // Neighbours stay close tile by tile if their ranges end together, as in a document, and head
    // by head if they are equally long, as under a window.
    item.head_by_head = 2 * p.work.totals->drift < p.work.totals->shift;
    item.previous_end = n > 0 ? visits[-1].end : 0;
    item.next_begin = n + 1 < key_tiles ? visits[1].begin : p.work.query_tiles;
    return item;
  }
};

}  // namespace levattn::cuda::hopper::fused
