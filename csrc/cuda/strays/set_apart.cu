#include <cub/block/block_reduce.cuh>

#include "cuda/primitives/fragment.cuh"
#include "cuda/primitives/stream.h"
#include "cuda/strays/set_apart.h"

namespace levattn::cuda {
namespace {

constexpr int kGroup = 64;  // tokens: about a tile's side

struct Tally {
  int strays, queries;
  int groups;   // that have a stray
  int earlier;  // strays before this block

  __device__ Tally operator+(const Tally& x) const {
    return {strays + x.strays, queries + x.queries, groups + x.groups, earlier + x.earlier};
  }

  // Their kernels are several times slower for a pair than the main ones. A third is a guess.
  __device__ bool is_sparse() const { return 3 * int64_t{strays} <= int64_t{kGroup} * groups; }
};

// Of the group's strays, those among its first `tokens`.
__device__ int count_first(uint64_t group, int tokens) {
  return __popcll(tokens >= kGroup ? group : group & ((1ull << max(tokens, 0)) - 1));
}

// Every block tallies its whole row, which spares a launch.
__device__ Tally tally_row(const uint64_t* groups, int tokens, int q_len, int first_token) {
  using Reduce = cub::BlockReduce<Tally, StrayBits::kBlock>;
  __shared__ Reduce::TempStorage storage;
  __shared__ Tally all;
  Tally own{};
  for (int first = threadIdx.x * kGroup; first < tokens; first += blockDim.x * kGroup) {
    const uint64_t group = groups[first / kGroup];
    own = own + Tally{__popcll(group), count_first(group, q_len - first), group != 0,
                      count_first(group, first_token - first)};
  }
  own = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) all = own;
  __syncthreads();
  return all;
}

__global__ void __launch_bounds__(StrayBits::kBlock)
    move_strays(PlanArrays a, const int* recurring, StrayBits bits) {
  const int64_t batch = blockIdx.x / bits.blocks;
  const int first = blockIdx.x % bits.blocks * StrayBits::kBlock, token = first + threadIdx.x;
  const int tokens = a.q_len + a.kv_len, room = Apart::room(a.q_len, a.kv_len);
  if (token == 0) a.apart.counts[batch] = {};
  if (recurring[batch] != 1) return;
  const auto* groups = reinterpret_cast<const uint64_t*>(bits.row(batch));
  const Tally tally = tally_row(groups, tokens, a.q_len, first);
  if (!tally.is_sparse() || tally.strays > room || token >= tokens) return;
  if (token == 0) {
    a.apart.counts[batch] = {tally.queries, tally.strays - tally.queries};
    a.rows[batch].scattered = 0;
  }

  int up_to = tally.earlier;
  for (int at = first; at <= token; at += kGroup) {
    up_to += count_first(groups[at / kGroup], token + 1 - at);
  }
  if (a.strays[batch * tokens + token]) {
    const bool is_key = token >= a.q_len;
    const int position = is_key ? token - a.q_len : token;
    Span& span =
        is_key ? a.kv_spans[batch * a.kv_len + position] : a.q_spans[batch * a.q_len + position];
    a.apart.strays[batch * room + up_to - 1] = {position, span.begin, span.end};
    span = {};
  }
  a.strays[batch * tokens + token] = up_to;
}

}  // namespace

void set_apart(const PlanArrays& arrays, const int* recurring, const StrayBits& bits,
               Stream stream) {
  stream.launch(move_strays,
                {checked_count(int64_t{arrays.batch} * bits.blocks), StrayBits::kBlock}, arrays,
                recurring, bits);
}

}  // namespace levattn::cuda
