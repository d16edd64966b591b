#include "cpu/scratch.h"

#include <memory>
#include <vector>

namespace levattn::cpu {
namespace {

struct alignas(64) Line {
  float values[16];
};

struct Slot {
  std::unique_ptr<Line[]> lines;
  size_t count = 0;
};

}  // namespace

float* Scratch::take(size_t count) {
  thread_local std::vector<Slot> slots;
  if (taken_ == slots.size()) slots.emplace_back();
  Slot& slot = slots[taken_++];
  const size_t lines = (count * sizeof(float) + sizeof(Line) - 1) / sizeof(Line);
  if (slot.count < lines) slot = {std::unique_ptr<Line[]>(new Line[lines]), lines};
  return reinterpret_cast<float*>(slot.lines.get());
}

}  // namespace levattn::cpu
