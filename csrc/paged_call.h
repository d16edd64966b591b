// A call of paged attention as the kernels see it.
//
// The tables come from the caller at run time and may hold anything. They are read only through the
// functions here, which clamp every value, so no kernel can leave its arrays.
#pragma once

#include <algorithm>

#include "call.h"

namespace levattn {

struct Sequence {
  int first_token, tokens;  // its queries
  int length;               // its keys, which include the queries' own

  // The keys that one of its queries sees.
  constexpr Span keys_of(int query, int window) const {
    const int end = std::max(length - tokens + query + 1, 0);
    return {std::max(end - window, 0), end};
  }
};

struct PagedCall {
  int tokens, heads, kv_heads, size;
  int pages, page_size, sequences, pages_per_sequence;
  Dtype dtype, cache_dtype;
  const void* q;      // [tokens, heads, size]
  const void* cache;  // [pages, page_size, 2 * kv_heads, size]: each head's key, then its value
  const int *kv_lens, *page_indices, *cu_q_lens, *num_seqs;
  const float* sinks;  // [heads], or null
  float scale, soft_cap;
  int window;  // longer than any sequence if there is none
  void* out;

  constexpr int group() const { return heads / kv_heads; }
  constexpr int used_sequences() const { return std::clamp(*num_seqs, 0, sequences); }
  constexpr int token_at(int index) const { return std::clamp(cu_q_lens[index], 0, tokens); }
  // The output is zero outside these.
  constexpr Span used_tokens() const { return {token_at(0), token_at(used_sequences())}; }

  constexpr Sequence sequence(int index) const {
    const int first = token_at(index);
    return {first, std::max(token_at(index + 1) - first, 0),
            std::clamp(kv_lens[index], 0, pages_per_sequence * page_size)};
  }

  // For a key within its sequence's length.
  constexpr int page_of(int index, int key) const {
    return std::clamp(page_indices[int64_t{index} * pages_per_sequence + key / page_size], 0,
                      pages - 1);
  }
  constexpr int slot_of(int index, int key) const {
    return page_of(index, key) * page_size + key % page_size;
  }

  // The same call with the tokens as one batch row, for code that the training kernels share.
  constexpr Call as_one_row() const {
    return {.shape = {1, tokens, pages_per_sequence * page_size, heads, kv_heads, size, size},
            .dtype = dtype,
            .q = q,
            .scale = scale,
            .soft_cap = soft_cap,
            .dropout_gain = 1.f};
  }
};

}  // namespace levattn
