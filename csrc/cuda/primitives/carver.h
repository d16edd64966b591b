// Cuts a workspace into arrays. Given no memory, it only counts the bytes that they need.
#pragma once

#include <cstddef>

#include "cuda/primitives/portable.h"

namespace levattn::cuda {

class Carver {
 public:
  explicit Carver(void* memory) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class Element>
  Element* take(int64_t count) {
    const uintptr_t address = start_ + bytes_;
    bytes_ += ceil_div(count * sizeof(Element), kAlignment) * kAlignment;
    return reinterpret_cast<Element*>(address);
  }

  // Of all that has been taken so far.
  size_t bytes() const { return bytes_; }

 private:
  static constexpr int kAlignment = 256;  // whole cache lines, for bulk copies and for discards

  uintptr_t start_;
  size_t bytes_ = 0;
};

}  // namespace levattn::cuda
