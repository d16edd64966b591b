// How the warps of a block wait for each other and for the copy engine.
#pragma once

#include "cuda/primitives/tile.cuh"

namespace levattn::cuda::hopper {

inline constexpr int kWarpgroupThreads = 128;

// Orders ordinary writes to shared memory before later reads by the tensor cores or the copy
// engine. It covers this thread's writes, and those that a barrier has ordered before it.
LEVATTN_INLINE void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of a converged warp. Unlike a test of the lane's number, this tells the compiler
// that the code under it runs once, so a bulk copy there needs no loop over the lanes.
LEVATTN_INLINE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The two sides of `Grid::early`. The next kernel may start once every block has let it.
LEVATTN_INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
LEVATTN_INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// An mbarrier. A phase ends when the set number of arrivals and all expected bytes have come.
class Barrier {
 public:
  LEVATTN_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  LEVATTN_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  // With a branch in place of the predicate, the first lane may repeat the code around it.
  LEVATTN_INLINE void arrive_as_warp() {
    __syncwarp();
    asm volatile(
        "{ .reg .pred first; setp.eq.u32 first, %1, 0;\n"
        "@first mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address()),
        "r"(lane_index())
        : "memory");
  }
  LEVATTN_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // On a new barrier a wait for parity 1 returns at once.
  LEVATTN_INLINE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  // Whether `wait` would return at once. Asked early, its round trip hides under other work.
  LEVATTN_INLINE bool passed(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }
  LEVATTN_INLINE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// One party's place in a Ring.
template <int kSlots>
class Cursor {
 public:
  Cursor() = default;
  LEVATTN_INLINE explicit Cursor(uint32_t count) : count_(count) {}

  LEVATTN_INLINE uint32_t count() const { return count_; }
  LEVATTN_INLINE int slot() const { return count_ % kSlots; }
  LEVATTN_INLINE uint32_t lap() const { return count_ / kSlots % 2; }
  LEVATTN_INLINE Cursor next() const {
    Cursor after = *this;
    ++after.count_;
    return after;
  }
  // Returns the place that it leaves.
  LEVATTN_INLINE Cursor advance() {
    const Cursor left = *this;
    ++count_;
    return left;
  }

 private:
  uint32_t count_ = 0;
};

// Slots that one producer fills in turn and several consumer warps read.
template <int kSlots>
class Ring {
 public:
  using Place = Cursor<kSlots>;

  LEVATTN_INLINE void init(int consumer_warps) {
    LEVATTN_UNROLLED(i, kSlots) {
      full_[i].init(1);
      empty_[i].init(consumer_warps);
    }
  }
  // Waits until the slot is free. The producer arrives on the result once it is filled.
  LEVATTN_INLINE Barrier& claim(Place at) {
    empty_[at.slot()].wait(at.lap() ^ 1);
    return full_[at.slot()];
  }
  LEVATTN_INLINE void wait(Place at) { full_[at.slot()].wait(at.lap()); }
  LEVATTN_INLINE bool has(Place at) { return full_[at.slot()].passed(at.lap()); }
  LEVATTN_INLINE void release(Place at) { empty_[at.slot()].arrive_as_warp(); }
  // For a consumer warp of which only one lane runs.
  LEVATTN_INLINE void release_alone(Place at) { empty_[at.slot()].arrive(); }

 private:
  Barrier full_[kSlots], empty_[kSlots];
};

// Warpgroups issue their matrix products in rotation. Left alone they fall into step, and the
// tensor cores then idle while all of them do their softmax at once.
template <int kWarpgroups>
class Turns {
 public:
  LEVATTN_INLINE explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  LEVATTN_INLINE void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstId + warpgroup_), "n"(kThreads) : "memory");
  }
  LEVATTN_INLINE void pass() const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstId + next), "n"(kThreads) : "memory");
  }

 private:
  static constexpr int kFirstId = 1;  // __syncthreads has 0
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  int warpgroup_;
};

}  // namespace levattn::cuda::hopper
