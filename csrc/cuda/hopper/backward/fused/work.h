// The fused backward kernel's units of work, and the shares of gradients that they yield. Plain
// C++, like schedule.h.
#pragma once

#include "cuda/attention/tile_lists.h"
#include "cuda/hopper/backward/fused/late_stats.h"

namespace levattn::cuda::hopper::fused {

// Sums over the key tiles of a batch row.
struct Totals {
  float tiles, squared_tiles;  // of the query tiles that each visits
};

// The query tiles that see some key of each half of a key tile.
struct Halves {
  Span tiles[2];
};

// In ranges of up to this many query tiles, neighbours stay closer without a pivot.
inline constexpr int kFewTiles = 4;

struct ShareBuffer;

struct Workspace {
  int query_tiles, key_tiles;
  const RowPlan* rows;
  int* queue;
  Totals* totals;  // [batch]
  Span* visits;    // [batch, key_tiles]: the query tiles that a key tile visits
  Halves* halves;  // [batch, key_tiles]
  int* pivots;     // [batch, key_tiles]: see `Pivots`
  // Partial sums, and a count for each: see share.cuh. Those of dq are [batch, heads, query_tiles],
  // and from `first_key_sum` on those of dk and dv are [batch, kv_heads, key_tiles, key shares].
  ShareBuffer* sums;
  int* counts;
  int first_key_sum;
  // Of a float32 gradient no share is the last, and a kernel of its own takes the sums.
  bool keeps_query_sums, keeps_key_sums;

  // Lists replace the ranges in the rows that they cover. Beside each entry stands its rank among
  // the visitors of its queries, doubled, plus 1 if it is the last.
  TileLists lists;
  int* ranks;
  uint32_t* visitors;  // [batch, head sets, runs, visitor_words]: a bit for each key tile

  LateStats late;
  bool is_one_wave;  // each block has just the item of its own number

  LEVATTN_PORTABLE int visitor_words() const { return ceil_div(key_tiles, 32); }
};

// A tile of keys, for one of the `parts` into which its group of query heads is cut.
struct Item {
  int batch, key_head, key_tile;
  int first_head;
  int heads;  // 0 ends the block's work
  int part, parts;
  bool is_listed;
  bool rotates;  // see `Rotation`
  Span tiles;    // if it is listed, their numbers in the lists
  // The key tile before this one visits the query tiles below `previous_end`, and the one after it
  // those from `next_begin` on.
  int previous_end, next_begin;
  int pivot;    // its steps start below this tile. At 0 they go head by head.
  int key_end;  // of its row
  Halves halves;

  LEVATTN_PORTABLE int steps() const { return (tiles.end - tiles.begin) * heads; }
  LEVATTN_PORTABLE int stats_round(const Workspace& work) const {
    return work.late.round_of(batch, is_listed ? work.query_tiles : tiles.end);
  }
  LEVATTN_PORTABLE bool sees(int half, int tile) const {
    return halves.tiles[half].begin <= tile && tile < halves.tiles[half].end;
  }
};

struct Step {
  int tile, head;

  // Steps run down the query tiles from the pivot, and then from the end down to the pivot.
  static LEVATTN_PORTABLE Step of(const Item& item, int index) {
    const auto [begin, end] = item.tiles;
    if (item.pivot == 0) {
      return {end - 1 - index % (end - begin), item.first_head + index / (end - begin)};
    }
    const int tile = item.pivot - 1 - index / item.heads;
    return {tile < begin ? tile + end - begin : tile, item.first_head + index % item.heads};
  }
};

// Where a share stands among those of its tile.
struct Share {
  int bits;

  static LEVATTN_PORTABLE Share none() { return {0}; }
  static LEVATTN_PORTABLE Share of(bool first, bool last) { return {4 | first << 1 | last}; }
  static LEVATTN_PORTABLE Share of_queries(const Item& item, int tile) {
    return of(tile >= item.previous_end, tile < item.next_begin);
  }
  static LEVATTN_PORTABLE Share of_keys(const Item& item) {
    return of(item.part == 0, item.part == item.parts - 1);
  }
  LEVATTN_PORTABLE bool exists() const { return bits; }
  LEVATTN_PORTABLE bool first() const { return bits & 2; }
  LEVATTN_PORTABLE bool last() const { return bits & 1; }
};

// Where all key tiles of a row start at once and visit the same queries, the last of them would
// trail the others by several steps, and nothing would follow to hide that. So each starts at its
// own query tile, and a tile's shares are ranked in the order in which they come.
//
// An item then waits for later ones too, so a head's items must all run at once.
struct Rotation {
  static constexpr int kMostKeyTiles = 32;  // NCCL leaves twice as many SMs

  int query_tiles, key_tiles;

  LEVATTN_PORTABLE bool fits() const {
    return key_tiles <= kMostKeyTiles && key_tiles <= query_tiles;
  }
  LEVATTN_PORTABLE int pivot(int key_tile) const {
    return (key_tile + 1) * query_tiles / key_tiles;
  }
  LEVATTN_PORTABLE int rank(int key_tile, int query_tile) const {
    const int first = ceil_div((query_tile + 1) * key_tiles, query_tiles) - 1;
    return key_tile - first + (key_tile < first ? key_tiles : 0);
  }
};

// The query tile of a step, and what the item adds to its dq.
struct Visit {
  int tile, rank;
  Share share;
  bool partial;  // a dense mask may hide some of it

  template <int kQueries, bool kMayBeListed = true>
  static LEVATTN_PORTABLE Visit of(const Workspace& work, const Item& item, Step step) {
    if (item.rotates) {
      const int rank = Rotation{work.query_tiles, work.key_tiles}.rank(item.key_tile, step.tile);
      return {step.tile, rank, Share::of(rank == 0, rank == work.key_tiles - 1), true};
    }
    if (!kMayBeListed || !item.is_listed)
      return {step.tile, item.key_tile, Share::of_queries(item, step.tile), true};
    const TileEntry entry = work.lists.tile(step.tile, kQueries);
    const int ranked = work.ranks[step.tile >> work.lists.run_bits];
    const bool last = (ranked & 1) && !work.keeps_query_sums;
    return {entry.position() / kQueries, ranked >> 1, Share::of(ranked < 2, last), entry.partial()};
  }
};

// Which of the workspace's sums a share goes to. The ranks of a sum's shares are consecutive, and
// need not start at 0.
struct Ticket {
  int place, rank;

  static LEVATTN_PORTABLE Ticket of_queries(const Shape& shape, const Workspace& work,
                                            const Item& item, int head, const Visit& visit) {
    return {(item.batch * shape.heads + head) * work.query_tiles + visit.tile, visit.rank};
  }
  // For share `index` of the `count` that make up an item's dk and dv.
  static LEVATTN_PORTABLE Ticket of_keys(const Shape& shape, const Workspace& work,
                                         const Item& item, int index, int count) {
    const int tile = (item.batch * shape.kv_heads + item.key_head) * work.key_tiles + item.key_tile;
    return {work.first_key_sum + tile * count + index, item.part};
  }
};

// Neighbouring key tiles share their reads and their sums in L2 if each reaches a query tile at the
// same step. In a document their ranges end together, so they start from the end. Under a window
// their ranges are equally long, so they start from one pivot for as long as they hold it. Anywhere
// else a pivot would only make a tile wait for the shares of the one before.
class Pivots {
 public:
  // Whether a key tile's range is the next one's, moved back. If none is, each pivot is the end.
  static LEVATTN_PORTABLE bool slides(Span visits, Span next) {
    const int length = visits.end - visits.begin;
    return visits.end != next.end && length == next.end - next.begin && length > kFewTiles;
  }

  // Takes a row's visits from the last key tile to the first.
  LEVATTN_PORTABLE int next(Span visits) {
    const auto [begin, end] = visits;
    if (pivot_ > end) pivot_ -= end - begin;
    if (!slides(visits, last_) || pivot_ > end || pivot_ <= begin) pivot_ = end;
    last_ = visits;
    return pivot_;
  }

 private:
  int pivot_ = 0;
  Span last_{};
};

// One batch row's visits, whose begins and ends both rise with the key tile.
struct RowVisits {
  const Span* visits;
  int key_tiles, query_tiles;

  // The end for key tile `n` that leaves no query tile out before the next one's begin.
  LEVATTN_PORTABLE int end_without_gap(int n) const {
    const int next = n + 1 < key_tiles ? visits[n + 1].begin : query_tiles;
    return visits[n].end > next ? visits[n].end : next;
  }
};

}  // namespace levattn::cuda::hopper::fused
