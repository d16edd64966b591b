#include "cpu/turn.h"

#include <limits>

namespace levattn::cpu {

constexpr int kFinished = std::numeric_limits<int>::max();

Turn::~Turn() { release(kFinished); }

void Turn::wait_for(int end) {
  for (int64_t block = first_running_; block < place_; ++block) {
    int reached;
    while ((reached = progress_[block].load()) < end) progress_[block].wait(reached);
    if (reached == kFinished && block == first_running_) ++first_running_;
  }
}

void Turn::release(int end) {
  progress_[place_].store(end);
  progress_[place_].notify_all();
}

}  // namespace levattn::cpu
