// The seam between the passes, which share out the work, and the code in tile/, which does it and
// is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "call.h"

namespace levattn::cpu {

class Turn;

// Consecutive rows of one key head. A row is a query and one of the heads that read this key head,
// numbered query * group + head in the group. With grouped heads a few queries thus fill a block,
// and little work is lost along the causal diagonal.
struct Block {
  int batch, kv_head;
  int64_t first_row;
  int rows;
};

// Rows that go through a product together, one to a vector lane.
inline constexpr int kPanelRows = 64;
// More rows would spread the cost of fetching keys further, but backward would outgrow the L2
// cache.
inline constexpr int kMaxBlockRows = 256;

// The sums over queries, in float32 and laid out like k and v. They start at zero.
struct KeyGradients {
  float *dk, *dv;
};

struct Kernel {
  void (*forward)(const Call&, const ForwardArrays&, const Block&);
  void (*backward)(const Call&, const BackwardArrays&, const KeyGradients&, const Block&, Turn&);
  // Adds to the sums. Of the arrays it needs only the operands.
  void (*sum_score_gradient)(const Call&, const BackwardArrays&, const ScoreSums&, const Block&);
  // Rounds `count` sums, from `offset` on, into the same places of an array of `dtype`.
  void (*narrow)(const float* sums, Dtype dtype, void* array, int64_t offset, int count);
};

}  // namespace levattn::cpu
