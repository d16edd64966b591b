// Fetches the rows that a block needs next, one before each patch of its products.
// They lie too far apart for the processor to foresee, and all at once they would stall it.
#pragma once

#include <cstdint>

namespace levattn::cpu {
namespace {

class Prefetcher {
 public:
  struct Rows {
    const char* first;
    int64_t stride, bytes;
    int count;  // at least 1
  };

  void clear() { arrays_ = current_ = 0; }
  void add(Rows rows) { queue_[arrays_++] = rows; }

  void step() {
    if (current_ == arrays_) return;
    Rows& rows = queue_[current_];
    for (int64_t i = 0; i < rows.bytes; i += 64) __builtin_prefetch(rows.first + i, 0, kIntoL2);
    if (--rows.count) {
      rows.first += rows.stride;
    } else {
      ++current_;
    }
  }

 private:
  static constexpr int kMaxArrays = 4;  // k, v, dk and dv
  static constexpr int kIntoL2 = 2;

  Rows queue_[kMaxArrays];
  int arrays_ = 0, current_ = 0;
};

}  // namespace
}  // namespace levattn::cpu
