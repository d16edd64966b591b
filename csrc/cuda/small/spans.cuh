// The small kernels read the queries' spans as the caller gave them. A plan would take as long as
// they do.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/attention/variants.cuh"

namespace levattn::cuda::small {

template <class Element>
struct Unplanned : Variant<Element, Level::kGeneral> {
  static constexpr bool kPlanned = false, kIrregular = false;
};

// Whatever the arrays hold, it lies within the keys. A position past the row's end sees nothing.
LEVATTN_INLINE Span span_of(const Call& call, int64_t batch, int query) {
  if (query >= call.shape.q_len) return {};
  if (!call.span_begins) return {0, call.shape.kv_len};
  const int64_t at = batch * call.shape.q_len + query;
  const Span span{max(call.span_begins[at], 0), min(call.span_ends[at], call.shape.kv_len)};
  return span.begin < span.end ? span : Span{};
}

// The keys that some queries see. Those past them may hold NaN. A whole warp runs this.
LEVATTN_INLINE Hull seen_keys(const Call& call, int64_t batch, Span queries) {
  Hull seen;
#pragma unroll 2
  for (int query = queries.begin + lane_index(); query < queries.end; query += 32) {
    seen.add(span_of(call, batch, query));
  }
  seen.merge_lanes();
  return seen;
}

}  // namespace levattn::cuda::small
