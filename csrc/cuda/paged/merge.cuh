// Merges the partial results of the decoding kernel, and zeroes the rows that no sequence has. The
// time goes on waiting for loads, so each warp has many on their way at once.
#pragma once

#include "cuda/paged/slices.cuh"

namespace levattn::cuda::paged {

template <class T>
LEVATTN_INLINE void store_pair(T* to, float low, float high) {
  if constexpr (sizeof(T) == 4) {
    *reinterpret_cast<float2*>(to) = {low, high};
  } else {
    *reinterpret_cast<uint32_t*>(to) = pack_pair<T>(low, high);
  }
}

template <class T>
LEVATTN_INLINE void zero_unused_rows(const PagedCall& call, Span used) {
  const int64_t words = int64_t{call.heads} * call.size * sizeof(T) / sizeof(uint4);
  const int64_t gap = max(used.end - used.begin, 0) * words, step = gridDim.x * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < call.tokens * words - gap;
       i += step) {
    static_cast<uint4*>(call.out)[i < used.begin * words ? i : i + gap] = {};
  }
}

// One row over all its parts, in order. A lane has four columns, and weighs one part of a batch.
template <class T>
LEVATTN_INLINE void merge_row(const Params& p, int slice, int parts, int head, int row,
                              int first_column, T* out) {
  constexpr int kBatch = 24;
  const PagedCall& call = p.call;
  const int kv_head = head / call.group(), column = first_column + 4 * lane_index();
  const auto* const partials =
      reinterpret_cast<const float4*>(p.partials + min(column, call.size - 4));
  // A sink is a first key whose value is zero.
  const float sink = call.sinks ? call.sinks[head] * kLog2E : -INFINITY;
  float top = fmaxf(sink, -FLT_MAX), total = fast_exp2(sink - top);
  float4 sum{};
  for (int first = 0; first < parts; first += kBatch) {
    const int count = min(parts - first, kBatch), own = first + min(lane_index(), count - 1);
    const int place = p.partial_row(slice + own, kv_head, own == 0, row);
    const float lse = lane_index() < count ? p.lse[place] : -INFINITY;
    float4 x[kBatch];
    LEVATTN_UNROLLED(i, kBatch) {
      if (i % 4 == 0 && i >= count) break;
      x[i] = partials[__shfl_sync(kAllLanes, place * (call.size / 4), i)];
    }
    float new_top = fmaxf(top, lse);
    LEVATTN_UNROLLED(bit, 5)
    new_top = fmaxf(new_top, __shfl_xor_sync(kAllLanes, new_top, 1 << bit));
    const float decay = fast_exp2(top - new_top), own_weight = fast_exp2(lse - new_top);
    top = new_top, total *= decay;
    sum = {sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay};
    LEVATTN_UNROLLED(i, kBatch) {
      if (i % 4 == 0 && i >= count) break;
      const float weight = __shfl_sync(kAllLanes, own_weight, i);
      total += weight;
      sum = {fmaf(weight, x[i].x, sum.x), fmaf(weight, x[i].y, sum.y), fmaf(weight, x[i].z, sum.z),
             fmaf(weight, x[i].w, sum.w)};
    }
  }
  if (column >= call.size) return;
  const float gain = total == 0.f ? 0.f : 1.f / total;
  store_pair(out + column, sum.x * gain, sum.y * gain);
  store_pair(out + column + 2, sum.z * gain, sum.w * gain);
}

// All threads of a grid of any shape run this. A job is one query head of one slice's Split. Most
// slices may have none, so each lane looks at one job, and then the warp does those that exist.
template <class T>
LEVATTN_INLINE void merge(const Params& p) {
  const PagedCall& call = p.call;
  const Span used = p.summary->used_tokens;
  const int group = call.group(), jobs = p.slices * call.heads, warps = gridDim.x * blockDim.x / 32;
  // Neighbouring jobs go to different SMs, as a long sequence's few jobs have most to load.
  for (int start = warp_index() * gridDim.x + blockIdx.x; start < jobs; start += 32 * warps) {
    const int own = start + lane_index() * warps;
    const bool exists = own < jobs && p.splits[own / call.heads].followers > 0;
    for (uint32_t left = __ballot_sync(kAllLanes, exists); left; left &= left - 1) {
      const int job = start + (__ffs(left) - 1) * warps;
      const int slice = job / call.heads, head = job % call.heads;
      const Split split = p.splits[slice];
      const int first = (head % group - split.first_row % group + group) % group;
      for (int row = first; row < split.rows; row += group) {
        const int64_t token = split.first_token + (split.first_row + row) / group;
        T* out = static_cast<T*>(call.out) + (token * call.heads + head) * call.size;
        for (int column = 0; column < call.size; column += 128) {
          merge_row(p, slice, 1 + split.followers, head, row, column, out);
        }
      }
    }
  }
  zero_unused_rows<T>(call, used);
}

}  // namespace levattn::cuda::paged
