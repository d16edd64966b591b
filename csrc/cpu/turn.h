// Makes the blocks of a key head add to each key's gradient in one fixed order, so that the sums do
// not depend on the threads. Every block walks its keys upwards, and stays behind those before it.
#pragma once

#include <atomic>
#include <cstdint>

namespace levattn::cpu {

class Turn {
 public:
  // `progress` has an entry for each block of the key head, all zero at first.
  Turn(std::atomic<int>* progress, int64_t place) : progress_(progress), place_(place) {}
  Turn(const Turn&) = delete;
  // Releases every key, so that a block that throws leaves no other waiting.
  ~Turn();

  // Until no earlier block will add to a key below `end`.
  void wait_for(int end);
  // This block will add to no more keys below `end`.
  void release(int end);

 private:
  std::atomic<int>* progress_;
  int64_t place_, first_running_ = 0;
};

}  // namespace levattn::cpu
