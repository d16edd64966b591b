// Runs numbered items of work on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace levattn::cpu {

struct Workers {
  int count;  // the calling thread included
  std::function<void(std::function<void()>)> schedule;

  // Returns when every item has ended, and then throws what any of them threw. Items start in
  // order and keep their thread, so one may wait for an earlier one.
  void run(int64_t items, const std::function<void(int64_t)>& body) const;
};

}  // namespace levattn::cpu
