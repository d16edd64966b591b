#include "cpu/plan.h"

#include <algorithm>
#include <unordered_map>

namespace levattn::cpu {
namespace {

template <class Visit>
void for_each_run(const int* ids, int length, Visit visit) {
  for (int begin = 0, end = 0; begin < length; begin = end) {
    while (end < length && ids[end] == ids[begin]) ++end;
    visit(ids[begin], Span{begin, end});
  }
}

}  // namespace

void plan(const PlanArrays& a, int64_t batch) {
  RowPlan& row = a.rows[batch] = {};
  const auto narrow = [&](Span queries, Span keys) {
    for (int64_t i = batch * a.q_len + queries.begin; i < batch * a.q_len + queries.end; ++i) {
      Span span{std::max(a.spans[i].begin, keys.begin), std::min(a.spans[i].end, keys.end)};
      // The keys past the last one that is really seen may hold NaN.
      const auto is_own = [&](int key) { return a.kv_ids[batch * a.kv_len + key] == a.q_ids[i]; };
      while (row.scattered && span.begin < span.end && !is_own(span.end - 1)) --span.end;
      a.q_spans[i] = span.begin < span.end ? span : Span{};
      row.key_end = std::max(row.key_end, a.q_spans[i].end);
    }
  };
  if (!a.q_ids) return narrow({0, a.q_len}, {0, a.kv_len});

  std::unordered_map<int, Span> extents;  // from an id to its first key and the one after its last
  for_each_run(a.kv_ids + batch * a.kv_len, a.kv_len, [&](int id, Span run) {
    const auto [entry, is_new] = extents.try_emplace(id, run);
    entry->second.end = run.end;
    row.scattered |= !is_new;
  });
  for_each_run(a.q_ids + batch * a.q_len, a.q_len,
               [&](int id, Span run) { narrow(run, extents[id]); });
}

}  // namespace levattn::cpu
