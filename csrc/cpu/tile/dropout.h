// Which attention weights dropout keeps: the same function as `levattn.dropout.keep`.
#pragma once

#include "cpu/tile/panel.h"

namespace levattn::cpu {
namespace {

// For one vector of a panel's rows.
class Dropout {
 public:
  Dropout(const Call& call, const Panel& panel, int lane) : threshold_(call.dropout_threshold) {
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t* seeds = call.dropout_seeds + 2 * panel.head_index(call.shape, lane + i);
      by_query_[i] = seeds[0] + static_cast<uint32_t>(panel.query[lane + i]) * 0x9E3779B1u;
      key_seed_[i] = seeds[1];
    }
  }

  // The kept weights, and zero for the others.
  LEVATTN_ALWAYS_INLINE Floats operator()(Floats weights, uint32_t key) const {
    Bits x = by_query_ ^ (key_seed_ + key * 0x85EBCA77u);
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x >= threshold_ ? weights : Floats{};
  }

 private:
  Bits by_query_{}, key_seed_{};
  uint32_t threshold_;
};

}  // namespace
}  // namespace levattn::cpu
