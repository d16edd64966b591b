// A block's working memory. Each thread keeps its own between calls, because fresh pages would cost
// a small call more than its arithmetic. The amount depends on the head sizes alone.
#pragma once

#include <cstddef>

namespace levattn::cpu {

class Scratch {
 public:
  // Uninitialised, aligned to a cache line, and valid until this thread uses another Scratch.
  float* take(size_t count);

 private:
  size_t taken_ = 0;
};

}  // namespace levattn::cpu
