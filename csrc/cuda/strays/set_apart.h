// The plan's last step: see `Apart`. Plain C++.
#pragma once

#include "call.h"
#include "cuda/primitives/carver.h"

namespace levattn::cuda {

class Stream;

// A bit for each token of a row, queries first, in whole blocks.
struct StrayBits {
  static constexpr int kBlock = 256;

  int blocks;
  uint32_t* words;

  static StrayBits carve(Carver& carver, int64_t batch, int tokens) {
    const int blocks = ceil_div(tokens, kBlock);
    return {blocks, carver.take<uint32_t>(batch * blocks * (kBlock / 32))};
  }
  LEVATTN_PORTABLE uint32_t* row(int64_t batch) const {
    return words + batch * blocks * (kBlock / 32);
  }
};

// `recurring` counts each row's ids that come back. The bits are read only where that is 1.
void set_apart(const PlanArrays& arrays, const int* recurring, const StrayBits& bits,
               Stream stream);

}  // namespace levattn::cuda
