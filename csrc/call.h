// An attention call as the kernels see it. Plain C++, because nvcc cannot compile XLA's FFI header:
// the handlers fill these records in, and the launch functions read them.
#pragma once

#include <cstdint>

namespace levattn {

enum class Dtype { kBfloat16, kFloat16, kFloat32 };  // float32 only on a CPU

// Arrays are dense [batch, length, heads, size], the layout in which a projection writes them.
struct Shape {
  int batch, q_len, kv_len, heads, kv_heads, head_size, value_size;
};

// That one block of a GPU holds.
inline constexpr int kMaxHeadSize = 256;

// The positions [begin, end) on the other axis that a query or a key attends with.
struct alignas(8) Span {
  int begin, end;
};

// What the plan found out about one batch row.
struct RowPlan {
  // Not 0 if some id has more than one run. On a GPU it counts those ids. The spans of their
  // tokens, the strays, include tokens of other documents, so the kernels test each pair as well.
  int scattered;
  // The queries' spans do not rise. A key's span then includes queries that do not see it, so the
  // kernels ask each query.
  int loose;
  // No query sees a key from here on. Such keys and values may hold anything, as in a cache.
  int key_end;
};

// A token that the plan has set apart. Only a query's span is used.
struct Stray {
  int position, begin, end;
};

// Where one id comes back and its tokens lie far between, lists would hold nearly every tile. The
// plan then gives those strays empty spans, and a kernel of their own overwrites their results.
struct Apart {
  struct Counts {
    int queries, keys;
  };
  Counts* counts;  // [batch], and zeros for other rows. Null if the call does not allow it.
  Stray* strays;   // [batch, room]: the queries in order, then the keys

  static constexpr int room(int q_len, int kv_len) { return (q_len + kv_len) / 3 + 1; }
};

// The mask but for its dense part, in memory linear in length whatever the number of documents.
// In Hopper's forward it is all null if every query sees every key.
struct Plan {
  const Span* q_spans;   // [batch, q_len]
  const Span* kv_spans;  // [batch, kv_len]; only on a GPU
  const RowPlan* rows;   // [batch]
  const int* q_ids;      // [batch, q_len], or null
  const int* kv_ids;     // [batch, kv_len], or null
  // [batch, q_len + kv_len], beside the ids on a GPU. For a query or a key that is a stray, its
  // id's number from 1 to `RowPlan::scattered`, and otherwise 0. In a row whose strays are apart,
  // how many of them lie up to each token.
  const int* strays;
  // [batch, q_len] and [batch, kv_len], beside the ids on a CPU: the positions, grouped by id. The
  // spans then go by places in these orders, in which each document is one run.
  const int *q_order, *kv_order;
  Apart apart;
};

// What a plan is made from, and where it goes.
struct PlanArrays {
  int batch, q_len, kv_len;
  const Span* spans;  // [batch, q_len]: the keys that each query may see, ids aside
  const int *q_ids, *kv_ids;
  Span *q_spans, *kv_spans;
  RowPlan* rows;
  int* strays;
  int *q_order, *kv_order;
  Apart apart;
};

// An array shaped like the scores, [batch, heads, q_len, kv_len], where any size may be 1.
template <class T>
struct Dense {
  T* data = nullptr;
  int examples_per_entry = 1;  // consecutive examples that share an entry of the first axis
  int query_stride = 0, key_stride = 0;
  int64_t entry_stride = 0, head_stride = 0;

  constexpr int64_t offset(int batch, int head, int query = 0) const {
    return batch / examples_per_entry * entry_stride + head * head_stride +
           int64_t{query} * query_stride;
  }
  constexpr T* row(int batch, int head, int query) const {
    return data + offset(batch, head, query);
  }
};

// A dense mask is summarised in squares of this many queries and keys, each with these bits.
inline constexpr int kCellSize = 16;
inline constexpr int kSomeVisible = 1, kSomeHidden = 2;

// A dense mask, and the forms in which the GPU kernels read it. A size of 1 stays 1 in each.
struct MaskArrays {
  int count, queries, keys;
  const uint8_t* mask;  // [count, queries, keys]
  uint8_t* cells;       // [count, queries / kCellSize, keys / kCellSize], rounded up
  // [count, queries, bit_words(keys)] and the reverse. Of each 128 positions, a word has the bits
  // of the 32 that one lane of a quad holds in a fragment.
  uint32_t *query_bits, *key_bits;
};

constexpr int bit_words(int length) { return length == 1 ? 1 : (length + 127) / 128 * 4; }

inline constexpr int kLineStep = 32;

struct PagedCall;

struct Call {
  Shape shape;
  Dtype dtype;
  const void *q, *k, *v;
  Plan plan;
  // [batch, q_len] each, or null for all keys. The kernels for small calls read these, and have no
  // plan.
  const int *span_begins, *span_ends;
  float scale;                    // positive
  float soft_cap;                 // 0 for none
  const uint32_t* dropout_seeds;  // [batch, heads, 2], or null for no dropout
  uint32_t dropout_threshold;
  float dropout_gain;   // 1 / (1 - rate)
  bool beside_traffic;  // a collective may be waiting for SMs
  bool as_large;        // it stands in for a large call, and so takes that one's kernels

  Dense<const uint8_t> mask;
  // Only on a GPU, from `MaskArrays`.
  Dense<const uint8_t> mask_cells;
  Dense<const uint32_t> query_bits, key_bits;
  Dense<const void> bias;
  bool float_bias;  // or else of `dtype`
  // Only on a GPU, and either may be null: copies of the bias that a thread can read 16 bytes at a
  // time. They have a line of `padded_length` for each query, or for each key. In each
  // `kLineStep` of a line, the eight values that one thread holds of a fragment's row are adjacent.
  Dense<const void> query_lines, key_lines;
  // ALiBi adds -slope * |query + diagonal - key|.
  const float* slopes;   // [batch, heads], or null
  const int* diagonals;  // [batch]

  // [batch, heads], or null. It marks float32 inputs that were scaled into float16, on a GPU. It
  // multiplies the logits, and the gradients are float32.
  const float* head_scales;

  // Only in backward: what forward wrote to the arrays of these names.
  Dense<const float> shifts;
  const int* shifted_rows;
  bool only_if_shifted;

  // Only on a CPU. If set, the keys and values are those of this sequence of its cache.
  const PagedCall* paged;
  int sequence;
};

struct ForwardArrays {
  const float* sinks;  // [batch, heads], or null
  void* out;
  // Only on a GPU, and bfloat16 like `out` in shape, or null: what rounding took off `out`. The
  // keys then pass last to first. A row's first key often has nearly all its weight, and the tensor
  // cores truncate each sum that they add to it.
  void* out_rest;
  // The rest may be null too. These three are [batch, heads, q_len], in base 2.
  float* lse;  // infinite for a query that sees nothing
  // The same in two parts for backward, whose weights are 2^((logit - shift) - log_sum). One float
  // could not hold log(n) beside a logit of 1e9. On a GPU the shift is 0 unless it is large.
  float *shifts, *log_sums;
  int* shifted_rows;  // [batch], only on a GPU: whether any of its shifts is not 0
};

struct BackwardArrays {
  const void *out, *out_rest, *d_out;  // the second may be null
  const float *log_sums, *d_lse;       // the second may be null
  // bfloat16 [batch, heads, padded_length(q_len)], beside `head_scales`. A query's logits are
  // multiplied by its factor, and so is their gradient before it is rounded to float16.
  const uint16_t* query_factors;
  void *dq, *dk, *dv;
  bool float_keys;  // dk and dv are float32, as for a caller that adds up several calls' parts
  // [batch, heads, 2, padded_length(q_len)]: log_sums, then delta = sum(out * d_out) - d_lse. The
  // order of the queries is the kernel's own. The caller gets the sinks' gradient from it.
  float* stats;
  // Beside `head_scales`, or null: int32 [batch, length, heads or kv_heads]. Each row of dq, dk and
  // dv is multiplied by two to this power.
  const int *dq_exponents, *dk_exponents, *dv_exponents;
  // Only for `Family::sums_bias`, or null: the scores' gradient, summed over what shares the bias.
  // Each key has a line of `padded_length(q_len)`, in the order of `stats`.
  Dense<float> bias_sums;
  // In its place, for a bias that nothing shares: the gradient itself, in the call's dtype. Its
  // rows are padded to a multiple of 4 keys.
  Dense<uint16_t> d_bias;
};

// To `Call::query_lines` or `key_lines` from a bias, or to its gradient from `bias_sums`.
enum class BiasOrder { kQueryLines, kKeyLines, kGradient };

struct Rearrangement {
  struct Matrices {
    void* data;
    Dtype dtype;  // only float32 is converted
    int rows, columns;
  };
  BiasOrder order;
  int64_t count;
  Matrices from, to;
};

// The scores' gradient, summed over some of its axes: that of a bias, or of ALiBi's slopes.
struct ScoreSums {
  Dense<float> sums;
  // The sums' last two sizes. Where one is below the length, positions wrap round.
  int queries, keys;
  // The examples that share an entry are summed in this many slices, each with `queries` rows.
  int slices;
  bool by_distance;    // each term is multiplied by ALiBi's -|query + diagonal - key|
  const float* gains;  // [batch, heads], or null: each term is multiplied by its head's
};

// All that the size of a workspace depends on. It is known at trace time.
struct Demand {
  Shape shape;
  bool packed, deterministic, float_keys;
  int mask_heads;  // 0 with no dense mask
};

constexpr Demand demand_of(const Call& call, bool deterministic = false, bool float_keys = false) {
  const int mask_heads = call.mask.head_stride ? call.shape.heads : 1;
  return {call.shape, call.plan.q_ids != nullptr, deterministic, float_keys,
          call.mask.data ? mask_heads : 0};
}

// Leaves room for a whole tile that starts at any query, so that loads of `stats` need no bounds.
constexpr int padded_length(int q_len) { return (q_len + 31) / 32 * 32 + 128; }

// Where a head's log_sums start in `stats`.
constexpr int64_t stats_offset(const Shape& shape, int64_t batch, int head) {
  return (batch * shape.heads + head) * 2 * padded_length(shape.q_len);
}

}  // namespace levattn
