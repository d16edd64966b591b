// How the small forward kernel divides a strip's keys: among the warps of a team, and among either
// the blocks of a cluster or the parts of key_parts.h. Plain C++.
#pragma once

#include <algorithm>

#include "cuda/attention/key_parts.h"

namespace levattn::cuda::small {

// Of 16 rows, for each key head.
inline int strips_of(const Shape& s) {
  return checked_count(ceil_div(int64_t{s.q_len} * (s.heads / s.kv_heads), 16));
}

struct KeyCut {
  struct Traits {
    int key_bytes;   // of a key and its value
    int most_warps;  // that an SM holds
    int busy_warps;  // that keep it busy. More only lengthen the merge.
  };

  int blocks, team, cluster, part_bits;
  float microseconds;

  // Parts are for calls that cannot give each SM a few blocks without.
  static int most_bits(const Shape& s) {
    int bits = 0;
    while (bits < KeyParts::kMostBits && all_strips(s) << bits < 2 * kLargeGpu &&
           s.kv_len >> (bits + 1) >= kLeastKeys) {
      ++bits;
    }
    return bits;
  }

  // `fits(cut)` tells whether all its clusters can run at once.
  template <class Fits>
  static KeyCut fastest(const Shape& s, const Traits& kernel, Fits fits) {
    const auto with = [&](int cluster, int bits) { return of(s, kernel, cluster, bits); };
    KeyCut best = with(1, 0);
    for (int bits = 1; bits <= most_bits(s); ++bits) {
      if (const KeyCut cut = with(1, bits); cut.microseconds < best.microseconds) best = cut;
    }
    if (all_strips(s) > kernel.most_warps * kLargeGpu / 2) return best;  // no cluster would fit
    for (int cluster = std::min(kLargestCluster, s.kv_len / kLeastKeys); cluster > 1; --cluster) {
      const KeyCut cut = with(cluster, 0);
      if (cut.microseconds < best.microseconds && fits(cut)) best = cut;
    }
    return best;
  }

 private:
  static constexpr int kLeastKeys = 32;  // for a warp
  static constexpr int kLargestCluster = 8;

  static int64_t all_strips(const Shape& s) { return int64_t{s.batch} * s.kv_heads * strips_of(s); }

  // Where blocks are many, several waves of larger teams end more evenly than one of small ones.
  static int team_for(int keys, int blocks_for_an_sm, const Traits& kernel) {
    const int one_wave = std::min({ceil_div(kernel.busy_warps, blocks_for_an_sm),
                                   kernel.most_warps / blocks_for_an_sm, keys / kLeastKeys});
    const int waves = std::min(kernel.most_warps / 2, keys / (4 * kLeastKeys));
    return std::max({one_wave, 2 * blocks_for_an_sm >= kernel.most_warps ? waves : 0, 1});
  }

  // The constants were fitted to an H200's times. The rates are in bytes a microsecond.
  static KeyCut of(const Shape& s, const Traits& kernel, int cluster, int bits) {
    constexpr float kOfMemory = 4.3e6f, kOfSm = 56e3f, kOfWarp = 7e3f;
    const int parts = cluster << bits, blocks = checked_count(all_strips(s) * parts);
    const int for_an_sm = ceil_div(blocks, kLargeGpu);
    const int team = team_for(s.kv_len / parts, for_an_sm, kernel);
    const float bytes = float(s.kv_len) * kernel.key_bytes / parts;
    const float reading =
        bytes * std::max({blocks / kOfMemory, for_an_sm / kOfSm, 1.f / (team * kOfWarp)});
    const float merging = bits > 0      ? 1.5f + 0.01f * bits
                          : cluster > 1 ? 0.6f + 0.2f * cluster
                                        : 0.f;
    return {blocks, team, cluster, bits, reading + merging};
  }
};

}  // namespace levattn::cuda::small
