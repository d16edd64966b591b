#include "cpu/workers.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace levattn::cpu {
namespace {

// The caller works too, and waits for items and not for helpers: the pool may be full of callers
// like it, one for each device. A helper that starts late finds no item, and never touches `body_`.
class Queue {
 public:
  Queue(int64_t items, const std::function<void(int64_t)>& body) : items_(items), body_(&body) {}

  void work() {
    int64_t done = 0;
    std::exception_ptr error;
    for (int64_t item; (item = next_.fetch_add(1)) < items_; ++done) {
      try {
        (*body_)(item);
      } catch (...) {
        error = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex_);
    if (error) error_ = error;
    if ((done_ += done) == items_) all_done_.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    all_done_.wait(lock, [&] { return done_ == items_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t items_;
  const std::function<void(int64_t)>* body_;
  std::atomic<int64_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_done_;
  int64_t done_ = 0;
  std::exception_ptr error_;
};

}  // namespace

void Workers::run(int64_t items, const std::function<void(int64_t)>& body) const {
  const auto queue = std::make_shared<Queue>(items, body);
  for (int64_t helper = 1; helper < std::min<int64_t>(count, items); ++helper) {
    schedule([queue] { queue->work(); });
  }
  queue->work();
  queue->wait();
}

}  // namespace levattn::cpu
