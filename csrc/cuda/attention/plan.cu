// Narrows the queries' spans to their documents, and transposes them into spans for the keys.
//
// Ids may be any integers in any order, so each batch row gets a hash table from an id to its first
// and last position. Only the two ends of a run touch the table, which keeps the atomics few.
//
// A key's span runs from the first query whose span ends after the key to the last whose span
// begins at or before it. Running extremes of the ends and the begins make both a search in sorted
// values. The span holds exactly the queries that see the key if the spans rise with the query.
#include <cub/block/block_scan.cuh>

#include "cuda/launch.h"
#include "cuda/primitives/carver.h"
#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/host.cuh"
#include "cuda/strays/set_apart.h"

namespace levattn::cuda {
namespace {

constexpr int kChunk = 1024;  // queries that one block scans: a power of 4
constexpr int kWriters = StrayBits::kBlock;

// Every field starts at zero and only grows, so a memset clears the table.
struct Document {
  int owner;        // 1 + a token that has this id
  int from_end[2];  // on each side, the length minus the first position
  int end[2];       // on each side, the last position plus one
  int number;       // as in `Plan::strays`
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

struct Workspace {
  int chunks;
  int* scattered;  // [batch]
  Document* tables;
  size_t cleared_bytes;  // those two, which are zero when the kernels begin
  // [batch, q_len]. Within its chunk, the least begin from a query on and the greatest end up to
  // it.
  Span* extremes;
  Span* hulls;  // [batch, chunks]
  StrayBits stray_bits;
  size_t bytes;

  Workspace(const Shape& s, bool packed, void* memory) : chunks(ceil_div(s.q_len, kChunk)) {
    Carver carver(memory);
    const int64_t packed_rows = packed ? s.batch : 0;
    scattered = carver.take<int>(packed_rows);
    tables = carver.take<Document>(packed_rows * Row::capacity(s.q_len, s.kv_len));
    cleared_bytes = carver.bytes();
    extremes = carver.take<Span>(int64_t{s.batch} * s.q_len);
    hulls = carver.take<Span>(int64_t{s.batch} * chunks);
    stray_bits = StrayBits::carve(carver, packed_rows, s.q_len + s.kv_len);
    bytes = carver.bytes();
  }
};

struct Token {
  int64_t batch;
  int index, side, position;

  __device__ Token(const PlanArrays& a, int blocks_per_row) {
    batch = blockIdx.x / blocks_per_row;
    index = blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x;
    side = index >= a.q_len;
    position = side ? index - a.q_len : index;
  }
};

constexpr Span kNothing{INT_MAX, 0};  // changes no hull

__device__ Span hull(Span a, Span b) { return {min(a.begin, b.begin), max(a.end, b.end)}; }

__device__ Span given_span(const PlanArrays& a, int64_t batch, int query) {
  if (query >= a.q_len) return Span{kNothing};
  const Span given = a.spans[batch * a.q_len + query];
  const Span span{max(given.begin, 0), min(given.end, a.kv_len)};
  return span.begin < span.end ? span : Span{kNothing};
}

// One scan runs up the ends and down the begins.
__device__ void scan_chunk(const PlanArrays& a, const Workspace& work, int64_t batch, int chunk) {
  using Scan = cub::BlockScan<Span, kChunk, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int up = chunk * kChunk + threadIdx.x, down = (chunk + 1) * kChunk - 1 - threadIdx.x;
  Span running{given_span(a, batch, down).begin, given_span(a, batch, up).end};
  Scan(storage).InclusiveScan(running, running, [](Span x, Span y) { return hull(x, y); });
  Span* extremes = work.extremes + batch * a.q_len;
  if (up < a.q_len) extremes[up].end = running.end;
  if (down < a.q_len) extremes[down].begin = running.begin;
  if (threadIdx.x == kChunk - 1) work.hulls[batch * work.chunks + chunk] = running;
}

__device__ void record_run(const Row& row, const Token& token, int& scattered) {
  const int length = row.length(token.side);
  if (token.position >= length) return;
  const int id = row.id(token.index);
  const bool opens = token.position == 0 || row.id(token.index - 1) != id;
  const bool closes = token.position == length - 1 || row.id(token.index + 1) != id;
  if (!opens && !closes) return;

  Document& document = row.find<true>(token.index);
  if (closes) atomicMax(&document.end[token.side], token.position + 1);
  const bool comes_back =
      opens && atomicMax(&document.from_end[token.side], length - token.position) != 0;
  if (comes_back && atomicMax(&document.number, 1) == 0) {
    atomicMax(&document.number, atomicAdd(&scattered, 1) + 1);
  }
}

__global__ void __launch_bounds__(kChunk) survey(PlanArrays a, Workspace work, int blocks_per_row) {
  const Token token(a, blocks_per_row);
  if (token.index == 0) a.rows[token.batch] = {};
  if (token.index / kChunk < work.chunks) scan_chunk(a, work, token.batch, token.index / kChunk);
  if (a.q_ids) record_run(Row(a, work.tables, token.batch), token, work.scattered[token.batch]);
}

// The keys whose spans will include this query.
__device__ Span claiming_keys(const PlanArrays& a, const Workspace& work, int64_t batch,
                              int query) {
  Span keys = work.extremes[batch * a.q_len + query];
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const Span other = work.hulls[batch * work.chunks + chunk];
    if (chunk < query / kChunk) keys.end = max(keys.end, other.end);
    if (chunk > query / kChunk) keys.begin = min(keys.begin, other.begin);
  }
  return keys;
}

__device__ Span queries_of(const PlanArrays& a, const Workspace& work, int64_t batch, int key) {
  int first_chunk = INT_MAX, last_chunk = -1;
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const Span keys = work.hulls[batch * work.chunks + chunk];
    if (keys.end > key) first_chunk = min(first_chunk, chunk);
    if (keys.begin <= key) last_chunk = chunk;
  }
  if (first_chunk > last_chunk) return {};
  // Both searches step together and try three places a step, so that their loads overlap.
  const Span* extremes = work.extremes + batch * a.q_len;
  int first = first_chunk * kChunk, last = last_chunk * kChunk;
  for (int step = kChunk / 4; step > 0; step /= 4) {
    int ends_before = 0, begins_before = 0;
    LEVATTN_UNROLLED(i, 3) {
      const int ahead = (i + 1) * step;
      ends_before += extremes[min(first + ahead - 1, a.q_len - 1)].end <= key;
      const int begin = extremes[min(last + ahead, a.q_len - 1)].begin;
      begins_before += begin <= key && last + ahead < a.q_len;
    }
    first += ends_before * step;
    last += begins_before * step;
  }
  return {first, last + 1};
}

// Returns the token's span.
__device__ Span write_span(const PlanArrays& a, const Workspace& work, const Token& token) {
  const Row row(a, work.tables, token.batch);
  if (token.position >= row.length(token.side)) return {};
  Span span = token.side ? queries_of(a, work, token.batch, token.position)
                         : given_span(a, token.batch, token.position);
  if (!token.side) {
    const Span claimed = claiming_keys(a, work, token.batch, token.position);
    if (claimed.begin < claimed.end && (claimed.begin < span.begin || claimed.end > span.end)) {
      a.rows[token.batch].loose = 1;
    }
  }
  if (a.q_ids) {
    const int other = 1 - token.side;
    const Document& document = row.find<false>(token.index);
    span = {max(span.begin, row.length(other) - document.from_end[other]),
            min(span.end, document.end[other])};
    a.strays[token.batch * (a.q_len + a.kv_len) + token.index] = document.number;
    // The keys past the last one that is really seen may hold NaN.
    if (!token.side && document.number) {
      while (span.begin < span.end && row.kv_ids[span.end - 1] != row.id(token.index)) --span.end;
    }
  }
  if (span.begin >= span.end) span = {};
  Span* spans = token.side ? a.kv_spans : a.q_spans;
  return spans[token.batch * row.length(token.side) + token.position] = span;
}

__global__ void write_spans(PlanArrays a, Workspace work, int blocks_per_row) {
  const Token token(a, blocks_per_row);
  RowPlan& row = a.rows[token.batch];
  if (token.index == 0 && a.q_ids) row.scattered = work.scattered[token.batch];
  const Span span = write_span(a, work, token);
  if (a.apart.counts && work.scattered[token.batch] == 1) {
    const int tokens = a.q_len + a.kv_len;
    const bool is_stray = token.index < tokens && a.strays[token.batch * tokens + token.index];
    work.stray_bits.row(token.batch)[token.index / 32] = __ballot_sync(kAllLanes, is_stray);
  }
  const int key_end = __reduce_max_sync(kAllLanes, token.side ? 0 : span.end);
  if (lane_index() == 0 && key_end > 0) atomicMax(&row.key_end, key_end);
}

}  // namespace

size_t plan_workspace_bytes(const Demand& demand) {
  return Workspace(demand.shape, demand.packed, nullptr).bytes;
}

void plan(const PlanArrays& a, void* workspace, Stream stream) {
  const Workspace work({a.batch, a.q_len, a.kv_len}, a.q_ids, workspace);
  if (a.q_ids) stream.clear(workspace, work.cleared_bytes);
  const int tokens = a.q_len + a.kv_len;
  const int surveyors = a.q_ids ? ceil_div(tokens, kChunk) : work.chunks;
  const int writers = ceil_div(tokens, kWriters);
  stream.launch(survey, {checked_count(int64_t{a.batch} * surveyors), kChunk}, a, work, surveyors);
  stream.launch(write_spans, {checked_count(int64_t{a.batch} * writers), kWriters}, a, work,
                writers);
  if (a.apart.counts) set_apart(a, work.scattered, work.stray_bits, stream);
}

}  // namespace levattn::cuda
