#include "cpu/plan.h"

#include <algorithm>
#include <unordered_map>

namespace levattn::cpu {
namespace {

// From each id to its first position and the one after its last.
using Extents = std::unordered_map<int, Span>;

template <class Visit>
void for_each_run(const PlanSide& side, Visit visit) {
  for (int begin = 0, end = 0; begin < side.length; begin = end) {
    while (end < side.length && side.ids[end] == side.ids[begin]) ++end;
    visit(side.ids[begin], Span{begin, end});
  }
}

Extents find_extents(const PlanSide& side, bool& scattered) {
  Extents extents;
  for_each_run(side, [&](int id, Span run) {
    const auto [entry, is_new] = extents.try_emplace(id, run);
    entry->second.end = run.end;
    scattered |= !is_new;
  });
  return extents;
}

// The tokens of `run` attend with those of `others` that lie from `low` to `high` ahead of them.
void write_spans(Span* spans, Span run, Span others, int64_t low, int64_t high) {
  for (int position = run.begin; position < run.end; ++position) {
    const int64_t begin = std::max<int64_t>(position + low, others.begin);
    const int64_t end = std::min<int64_t>(position + high + 1, others.end);
    spans[position] = begin < end ? Span{static_cast<int>(begin), static_cast<int>(end)} : Span{};
  }
}

void write_side(const PlanSide& side, const PlanSide& other, int64_t low, int64_t high,
                bool& scattered) {
  if (!side.ids) return write_spans(side.spans, {0, side.length}, {0, other.length}, low, high);
  const Extents extents = find_extents(other, scattered);
  for_each_run(side, [&](int id, Span run) {
    const auto entry = extents.find(id);
    write_spans(side.spans, run, entry == extents.end() ? Span{} : entry->second, low, high);
  });
}

}  // namespace

bool plan(int low, int high, const PlanSide& queries, const PlanSide& keys) {
  bool scattered = false;
  write_side(queries, keys, low, high, scattered);
  write_side(keys, queries, -int64_t{high}, -int64_t{low}, scattered);
  return scattered;
}

}  // namespace levattn::cpu
