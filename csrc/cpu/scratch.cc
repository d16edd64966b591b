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

// Under AddressSanitizer nothing is reused, as a roomy slot would hide an overrun.
bool serves([[maybe_unused]] const Slot& slot, [[maybe_unused]] size_t lines) {
#ifdef __SANITIZE_ADDRESS__
  return false;
#else
  return slot.count >= lines;
#endif
}

}  // namespace

float* Scratch::take(size_t count) {
  thread_local std::vector<Slot> slots;
  if (taken_ == slots.size()) slots.emplace_back();
  Slot& slot = slots[taken_++];
  const size_t lines = (count * sizeof(float) + sizeof(Line) - 1) / sizeof(Line);
  if (!serves(slot, lines)) slot = {std::unique_ptr<Line[]>(new Line[lines]), lines};
  return reinterpret_cast<float*>(slot.lines.get());
}

}  // namespace levattn::cpu
