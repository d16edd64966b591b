// The order and size of the fused backward kernel's items. They depend on the documents' lengths,
// so each block derives them from the totals, and all get the same answer.
//
// Key heads are counted through the whole batch here. For each, items go out by rising key tile and
// rising part. An item waits only for items before it in that order, which are already running, so
// the kernel cannot deadlock. `Rotation` is the one exception. This is plain C++, so that a test
// can check both without a GPU.
#pragma once

#include <cmath>

#include "cuda/hopper/backward/fused/work.h"
#include "cuda/primitives/section_order.h"

namespace levattn::cuda::hopper::fused {

// Some key heads, whose groups are all cut into the same number of parts.
struct Phase {
  int first_key_head, key_heads, parts, width;
};

struct Schedule {
  Phase bulk, tail;
  int uncut_tiles;  // the tail's first key tiles, which have as few parts as the bulk
  bool head_by_head;

  // For `Workspace::is_one_wave`. A head's items are neighbours, for `Rotation`.
  static LEVATTN_PORTABLE Schedule of_one_wave(const Shape& shape) {
    return {{0, shape.batch * shape.kv_heads, shape.heads / shape.kv_heads, 1}};
  }

  // `row` stands for all rows.
  static LEVATTN_PORTABLE Schedule of(const Shape& shape, const Workspace& work, Totals row,
                                      int blocks) {
    const int group = shape.heads / shape.kv_heads, key_heads = shape.batch * shape.kv_heads;
    const float mean_steps = row.tiles * group / work.key_tiles;
    const float long_steps = row.squared_tiles / row.tiles * group;

    // The longer items are, the later each starts after its neighbour. Past this length what they
    // share has left L2 by then.
    constexpr float kMostSteps = 200;
    int parts = 1;
    while (parts < group && (group % parts || mean_steps > kMostSteps * parts)) ++parts;

    // Taking turns between key heads spaces neighbours about this many steps apart, so that a share
    // seldom has to wait for the one before it.
    constexpr float kLagSteps = 2;
    const auto width = [&](int cut, int count) -> int {
      return fmaxf(1.f, fminf(count, rintf(kLagSteps * blocks * cut / mean_steps)));
    };
    const auto phase = [&](int first, int count, int cut) {
      return Phase{first, count, cut, width(cut, count * cut)};
    };
    const bool few = long_steps <= kFewTiles * group;
    if (parts == group) return {phase(0, key_heads, parts), {}, 0, few};

    // The last key heads go one head at a time, so that no long item starts just before the end.
    // There are enough of them to keep the other blocks busy while the last long item runs.
    const float needed = blocks * long_steps / parts / (mean_steps * work.key_tiles);
    int tail = fminf(key_heads, ceilf(needed)), uncut_tiles = 0;
    // On long rows one key head is far more than enough, and short items cost more. So the tail
    // takes the heads that are left over from whole sections, and cuts only their last key tiles.
    // On average the other blocks are half way through an item then.
    constexpr float kLittle = 0.6f;
    if (needed < kLittle) {
      tail += (key_heads - tail) % width(parts, key_heads);
      uncut_tiles = work.key_tiles * (1.f - needed / 2 / tail);
    }
    return {phase(0, key_heads - tail, parts), phase(key_heads - tail, tail, group), uncut_tiles,
            few};
  }

  // An item with no heads once the work is out.
  template <bool kGeneral>
  LEVATTN_PORTABLE Item item(const Shape& shape, const Workspace& work, int index) const {
    const int key_tiles = work.key_tiles, bulk_items = bulk.key_heads * bulk.parts * key_tiles;
    const int uncut_sets = tail.key_heads * bulk.parts, uncut_items = uncut_sets * uncut_tiles;
    Phase phase = bulk;
    Span tiles{0, key_tiles};
    if (index >= bulk_items + uncut_items) {
      index -= bulk_items + uncut_items;
      phase = tail;
      tiles.begin = uncut_tiles;
    } else if (index >= bulk_items) {
      index -= bulk_items;
      phase = {tail.first_key_head, tail.key_heads, bulk.parts, uncut_sets};
      tiles.end = uncut_tiles;
    }
    const SectionOrder order{phase.key_heads * phase.parts, tiles.end - tiles.begin, phase.width};
    if (index >= order.count()) return {};

    const auto [head_set, tile] = order.item(index);
    const int n = tiles.begin + tile;
    const int key_head = phase.first_key_head + head_set % phase.key_heads;
    Item item{};
    item.batch = key_head / shape.kv_heads;
    item.key_head = key_head % shape.kv_heads;
    item.key_tile = n;
    item.key_end = work.rows[item.batch].key_end;
    item.part = head_set / phase.key_heads;
    item.parts = phase.parts;
    item.heads = shape.heads / shape.kv_heads / phase.parts;
    item.first_head = (item.key_head * item.parts + item.part) * item.heads;
    item.is_listed = work.lists.cover(work.rows[item.batch]);
    if (item.is_listed) {
      const int list = work.lists.index(item.batch, item.first_head, n);
      item.tiles.begin = work.lists.first_tile(list);
      item.tiles.end = item.tiles.begin + work.lists.counts[list];
      item.pivot = head_by_head ? 0 : item.tiles.end;
      item.halves = {{item.tiles, item.tiles}};
    } else {
      const Span* visits = work.visits + int64_t{item.batch} * key_tiles + n;
      item.tiles = visits[0];
      item.halves = work.halves[int64_t{item.batch} * key_tiles + n];
      item.pivot = head_by_head ? 0 : work.pivots[int64_t{item.batch} * key_tiles + n];
      item.previous_end = n > 0 ? visits[-1].end : 0;
      item.next_begin = n + 1 < key_tiles ? visits[1].begin : work.query_tiles;
      const Rotation rotation{work.query_tiles, key_tiles};
      item.rotates = work.is_one_wave && !work.keeps_query_sums && rotation.fits() &&
                     visits[-n].end == work.query_tiles && visits[key_tiles - 1 - n].begin == 0;
      if (item.rotates) item.pivot = rotation.pivot(n);
    }
    // As if one more part of the group, or one more key tile for all queries, came later.
    if (work.keeps_key_sums) ++item.parts;
    if (kGeneral && work.keeps_query_sums) item.next_begin = 0;
    return item;
  }
};

}  // namespace levattn::cuda::hopper::fused
