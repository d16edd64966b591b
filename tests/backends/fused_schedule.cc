// Runs the fused backward kernel's scheduling arithmetic on the host, for test_fused_schedule.py.
#include <vector>

#include "cuda/hopper/backward/fused/schedule.h"

using namespace levattn;
using namespace levattn::cuda::hopper::fused;

// `visits` is [batch, key_tiles], with begins and ends that rise, and has its gaps closed here. For
// each share, in the order of the queue, it writes: item, sum, rank, first, last, batch, head, key
// tile, query tile (-1 for dk and dv) and step. It returns how many there are. With 0 `blocks`,
// each item has its own.
extern "C" int list_shares(const Shape* shape, int query_tiles, int key_tiles, Span* visits,
                           int blocks, int keeps_sums, int* out, int capacity) {
  Totals totals{};
  std::vector<int> pivots(shape->batch * key_tiles);
  for (int batch = 0; batch < shape->batch; ++batch) {
    Span* own = visits + batch * key_tiles;
    const RowVisits row{own, key_tiles, query_tiles};
    for (int n = 0; n < key_tiles; ++n) own[n].end = row.end_without_gap(n);
    Pivots placed;
    for (int n = key_tiles - 1; n >= 0; --n) pivots[batch * key_tiles + n] = placed.next(own[n]);
    for (int n = 0; n < key_tiles; ++n) {
      const float tiles = own[n].end - own[n].begin;
      totals.tiles += tiles / shape->batch, totals.squared_tiles += tiles * tiles / shape->batch;
    }
  }
  std::vector<Halves> halves(pivots.size());
  const std::vector<RowPlan> rows(shape->batch);
  const Workspace work{.query_tiles = query_tiles,
                       .key_tiles = key_tiles,
                       .rows = rows.data(),
                       .visits = visits,
                       .halves = halves.data(),
                       .pivots = pivots.data(),
                       .first_key_sum = shape->batch * shape->heads * query_tiles,
                       .keeps_query_sums = keeps_sums == 2,
                       .keeps_key_sums = keeps_sums > 0,
                       .is_one_wave = blocks == 0};
  const Schedule schedule =
      blocks ? Schedule::of(*shape, work, totals, blocks) : Schedule::of_one_wave(*shape);

  int count = 0;
  for (int index = 0;; ++index) {
    const Item item = schedule.item<true>(*shape, work, index);
    if (item.heads == 0) return count;
    const auto write = [&](Ticket ticket, Share share, int head, int query_tile, int step) {
      if (count++ >= capacity) return;
      for (const int x : {index, ticket.place, ticket.rank, int{share.first()}, int{share.last()},
                          item.batch, head, item.key_tile, query_tile, step}) {
        *out++ = x;
      }
    };
    for (int i = 0; i < item.steps(); ++i) {
      const Step step = Step::of(item, i);
      const Visit visit = Visit::of<64>(work, item, step);
      write(Ticket::of_queries(*shape, work, item, step.head, visit), visit.share, step.head,
            visit.tile, i);
    }
    write(Ticket::of_keys(*shape, work, item, 0, 1), Share::of_keys(item), item.key_head, -1,
          item.steps());
  }
}
