// Turns a band and segment ids into spans.
//
// Ids may be any integers in any order, so each batch row gets a hash table from an id to its first
// and last position. Only the two ends of a run touch the table, which keeps the atomics few.
#include "cuda/launch.h"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda {
namespace {

constexpr int kThreads = 256;

// Every field starts at zero and only grows, so a memset clears the table.
struct Document {
  int owner;        // 1 + a token that has this id
  int from_end[2];  // on each side, the length minus the first position
  int end[2];       // on each side, the last position plus one
};

// Both sides of one batch row. Tokens are numbered queries first, then keys.
struct Row {
  int q_len, kv_len;
  const int *q_ids, *kv_ids;
  Document* table;

  __host__ __device__ static int64_t capacity(int q_len, int kv_len) {
    return (int64_t{q_len} + kv_len) * 5 / 4 + 1;
  }
  __device__ Row(const PlanArrays& a, Document* tables, int64_t batch)
      : q_len(a.q_len),
        kv_len(a.kv_len),
        q_ids(a.q_ids + batch * a.q_len),
        kv_ids(a.kv_ids + batch * a.kv_len),
        table(tables + batch * capacity(a.q_len, a.kv_len)) {}

  __device__ int length(int side) const { return side ? kv_len : q_len; }
  __device__ int id(int token) const {
    return token < q_len ? q_ids[token] : kv_ids[token - q_len];
  }

  template <bool kInsert>
  __device__ Document& find(int token) const {
    const int wanted = id(token);
    const uint32_t slots = capacity(q_len, kv_len);
    for (uint32_t slot = __umulhi(wanted * 0x9E3779B1u, slots);; slot = (slot + 1) % slots) {
      const int owner = kInsert ? atomicCAS(&table[slot].owner, 0, token + 1) : table[slot].owner;
      if (owner == 0 || id(owner - 1) == wanted) return table[slot];
    }
  }
};

struct Token {
  int batch, index, side, position;

  __device__ explicit Token(const PlanArrays& a) {
    const int blocks = ceil_div(a.q_len + a.kv_len, kThreads);
    batch = blockIdx.x / blocks;
    index = blockIdx.x % blocks * kThreads + threadIdx.x;
    side = index >= a.q_len;
    position = side ? index - a.q_len : index;
  }
};

__global__ void record_runs(PlanArrays a, Document* tables, int* scattered) {
  const Token token(a);
  const Row row(a, tables, token.batch);
  const int length = row.length(token.side);
  if (token.position >= length) return;
  const int id = row.id(token.index);
  const bool opens = token.position == 0 || row.id(token.index - 1) != id;
  const bool closes = token.position == length - 1 || row.id(token.index + 1) != id;
  if (!opens && !closes) return;

  Document& document = row.find<true>(token.index);
  if (closes) atomicMax(&document.end[token.side], token.position + 1);
  if (opens && atomicMax(&document.from_end[token.side], length - token.position) != 0) {
    scattered[token.batch] = 1;
  }
}

__global__ void write_spans(PlanArrays a, Document* tables, const int* scattered) {
  const Token token(a);
  const Row row(a, tables, token.batch);
  if (token.position >= row.length(token.side)) return;
  if (token.index == 0) a.scattered[token.batch] = a.q_ids ? scattered[token.batch] : 0;

  const int other = 1 - token.side;
  const int64_t low = a.band[2 * token.batch], high = a.band[2 * token.batch + 1];
  int64_t begin = max(token.position + (token.side ? -high : low), int64_t{0});
  int64_t end = min(token.position + (token.side ? -low : high) + 1, int64_t{row.length(other)});
  if (a.q_ids) {
    const Document& document = row.find<false>(token.index);
    begin = max(begin, int64_t{row.length(other) - document.from_end[other]});
    end = min(end, int64_t{document.end[other]});
  }
  Span* spans = token.side ? a.kv_spans : a.q_spans;
  spans[int64_t{token.batch} * row.length(token.side) + token.position] =
      begin < end ? Span{static_cast<int>(begin), static_cast<int>(end)} : Span{0, 0};
}

}  // namespace

size_t plan_workspace_bytes(int batch, int q_len, int kv_len) {
  return batch * (sizeof(int) + Row::capacity(q_len, kv_len) * sizeof(Document));
}

void plan(const PlanArrays& a, void* workspace, cudaStream_t stream) {
  const int blocks = checked_count(int64_t{a.batch} * ceil_div(a.q_len + a.kv_len, kThreads));
  // The flags are gathered in the workspace so that one memset clears them with the tables.
  int* scattered = static_cast<int*>(workspace);
  auto* tables = reinterpret_cast<Document*>(scattered + a.batch);
  if (a.q_ids) {
    check(cudaMemsetAsync(workspace, 0, plan_workspace_bytes(a.batch, a.q_len, a.kv_len), stream),
          "clearing the document table");
    record_runs<<<blocks, kThreads, 0, stream>>>(a, tables, scattered);
  }
  write_spans<<<blocks, kThreads, 0, stream>>>(a, tables, scattered);
  check(cudaGetLastError(), "launching the mask plan");
}

}  // namespace levattn::cuda
