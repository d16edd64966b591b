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

// The positions [begin, end) on the other axis that a query or a key attends with.
struct alignas(8) Span {
  int begin, end;
};

// The whole mask, in memory linear in length whatever the number of documents.
struct Plan {
  const Span* q_spans;   // [batch, q_len]
  const Span* kv_spans;  // [batch, kv_len]
  // [batch]. Non-zero where some id has more than one run. A span then includes tokens of other
  // documents, and the kernel compares the ids as well.
  const int* scattered;
  const int* q_ids;   // [batch, q_len], or null
  const int* kv_ids;  // [batch, kv_len], or null
};

struct Call {
  Shape shape;
  Dtype dtype;
  const void *q, *k, *v;
  Plan plan;
  float scale;                    // positive
  float soft_cap;                 // 0 for none
  const uint32_t* dropout_seeds;  // [batch, heads, 2], or null for no dropout
  uint32_t dropout_threshold;
  float dropout_gain;  // 1 / (1 - rate)
};

struct ForwardArrays {
  const float* sinks;  // [batch, heads], or null
  void* out;
  float* lse;  // [batch, heads, q_len], in base 2; infinite for a query that sees nothing
};

struct BackwardArrays {
  const void *out, *d_out;
  const float* lse;
  void *dq, *dk, *dv;
  // [batch, heads, 2, padded_length(q_len)]: lse, then delta = sum(out * d_out). The order of the
  // queries is the kernel's own. The caller gets the sinks' gradient from it.
  float* stats;
};

// Leaves room for a whole tile that starts at any query, so that loads of `stats` need no bounds.
constexpr int padded_length(int q_len) { return (q_len + 31) / 32 * 32 + 128; }

// Where a head's lse starts in `stats`.
constexpr int64_t stats_offset(const Shape& shape, int64_t batch, int head) {
  return (batch * shape.heads + head) * 2 * padded_length(shape.q_len);
}

}  // namespace levattn
