// The seam between the passes, which share out the work, and the code in tile/, which does it and
// is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "call.h"

namespace levattn::cpu {

class Turn;

// An array shaped like the scores, [batch, heads, q_len, kv_len], where any size may be 1.
template <class T>
struct Dense {
  T* data = nullptr;
  int examples_per_entry = 1;  // consecutive examples that share an entry of the first axis
  int64_t entry_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  T* row(int batch, int head, int query) const {
    return data + batch / examples_per_entry * entry_stride + head * head_stride +
           query * query_stride;
  }
};

// A call with the operands that only this platform takes.
struct Job : Call {
  Dense<const uint8_t> mask;
  Dense<const float> bias;
};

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
  void (*forward)(const Job&, const ForwardArrays&, const Block&);
  void (*backward)(const Job&, const BackwardArrays&, const KeyGradients&, const Block&, Turn&);
  // Adds to `d_bias`. Of the arrays it needs only out, d_out and lse.
  void (*bias_gradient)(const Job&, const BackwardArrays&, const Dense<float>& d_bias,
                        const Block&);
  // Rounds `count` sums, from `offset` on, into the same places of an array of `dtype`.
  void (*narrow)(const float* sums, Dtype dtype, void* array, int64_t offset, int count);
};

}  // namespace levattn::cpu
