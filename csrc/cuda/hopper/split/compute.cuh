// The warpgroups that compute a split backward pass. In its turn a warpgroup issues the previous
// tile's sum and this tile's products. It does the arithmetic on them during the other's turn.
#pragma once

#include "cuda/hopper/split/layout.cuh"

namespace levattn::cuda::hopper::split {

template <class Pass, class Variant>
class Compute {
  using T = typename Variant::T;
  using Memory = Shared<Pass>;
  using Place = Cursor<Memory::kSlots>;

 public:
  LEVATTN_INLINE Compute(const Params& params, Memory& shared, int warp)
      : p_(params), shared_(shared), warp_(warp), turns_(warp / 4) {}

  LEVATTN_INLINE void run() {
    for (Cursor<Memory::kItemSlots> item_at;; item_at.advance(), own_at_.advance()) {
      shared_.item_ring.wait(item_at);
      item_ = shared_.items[item_at.slot()];
      shared_.item_ring.release(item_at);
      steps_left_ = uniform(item_.tiles * item_.heads);
      if (steps_left_ == 0) return;
      start_item();
      take_step<false>();
#pragma unroll 1
      while (steps_left_ > 0) take_step<true>();
      turns_.take();
      issue_sum();
      turns_.pass();
      receive_sum<0>();
      store();
    }
  }

 private:
  LEVATTN_INLINE void start_item() {
    const Call& call = p_.call;
    mask_ = RowMask::read(Pass::kOwnsQueries ? call.plan.q_spans : call.plan.kv_spans,
                          p_.result.length, call.plan.scattered, item_.own.batch, row());
    if constexpr (Pass::kOwnsQueries) {
      const float* lse = p_.stats + stats_offset(call.shape, item_.own.batch, item_.own.head) + row();
      const float* delta = lse + padded_length(call.shape.q_len);
      row_stats_ = {{lse[0], lse[8]}, {delta[0], delta[8]}};
    }
    tile_ = head_ = 0;
    sum_.clear();
    shared_.own_ring.wait(own_at_);
  }

  template <bool kAfterAnother>
  LEVATTN_INLINE void take_step() {
    const int slot = at_.slot(), first_row = warp_ / 4 * kWarpgroupRows;
    Fragment<Pass::kStreamed> s, dp;
    turns_.take();
    if (kAfterAnother) issue_sum();
    // The operand of the sum was given back last, so it is asked for last.
    if constexpr (!Pass::kSumsValues) {
      shared_.value_ring.wait(at_);
      issue_dots<T>(dp, shared_.own_values, first_row, shared_.values[slot]);
      if (kAfterAnother) receive_sum<1>();
    }
    shared_.head_ring.wait(at_);
    issue_dots<T>(s, shared_.own_heads, first_row, shared_.heads[slot]);
    turns_.pass();
    if constexpr (Pass::kSumsValues) {
      if (kAfterAnother) receive_sum<1>();
      await_products<0>(s);
      shared_.head_ring.release(at_);
    } else {
      await_products<1>(dp);
      shared_.value_ring.release(at_);
      await_products<0>(s);
    }
    if (--steps_left_ == 0) shared_.own_ring.release(own_at_);

    if constexpr (Pass::kSumsValues) {
      shared_.value_ring.wait(at_);
      gradient(shared_.stats[slot].view(mask_.column)).compute_weights(s);
      factors_.pack(s.x);
    } else {
      if constexpr (Pass::kOwnsQueries) {
        gradient(row_stats_).compute(s, dp, [] {});
      } else {
        gradient(shared_.stats[slot].view(mask_.column)).compute(s, dp, [] {});
      }
      factors_.pack(dp.x);
    }
    if (++head_ == item_.heads) head_ = 0, ++tile_;
    at_.advance();
  }

  template <class Stats>
  LEVATTN_INLINE auto gradient(const Stats& stats) const {
    using Where = TilePlace<Pass::kOwnsQueries>;
    const Origin streamed = item_.template at<Pass>(tile_, head_);
    const int head = Pass::kOwnsQueries ? item_.own.head : streamed.head;
    return score_gradient<Variant::kExtras>(
        p_.call, p_.scale, mask_, Where{streamed.batch, head, row(), streamed.position}, stats);
  }

  LEVATTN_INLINE void issue_sum() {
    if constexpr (Pass::kSumsValues) {
      issue_weighted_sum(sum_, factors_, shared_.values[sum_at_.slot()]);
    } else {
      issue_weighted_sum(sum_, factors_, shared_.heads[sum_at_.slot()]);
    }
  }

  template <int kPending>
  LEVATTN_INLINE void receive_sum() {
    await_products<kPending>(sum_, factors_);
    (Pass::kSumsValues ? shared_.value_ring : shared_.head_ring).release(sum_at_);
    sum_at_.advance();
  }

  // Straight from registers, since shared memory is full. Neighbouring lanes swap half of what they
  // hold, so that a quad writes a whole 32-byte sector.
  LEVATTN_INLINE void store() {
    const Array& result = p_.result;
    const bool odd = lane_index() % 2;
    const int first_column = lane_index() % 4 / 2 * 4 + odd * 8;
    LEVATTN_UNROLLED(r, 2) {
      const int position = row() + 8 * r;
      T* out = static_cast<T*>(const_cast<void*>(result.data)) +
               ((int64_t{item_.own.batch} * result.length + position) * result.heads +
                item_.own.head) * result.size + first_column;
      LEVATTN_UNROLLED(i, Pass::kResultSize / 16) {
        const uint32_t low = pair(r, 4 * i), high = pair(r, 4 * i + 2);
        const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        if (position < result.length && first_column + 16 * i < result.size) {
          *reinterpret_cast<uint2*>(out + 16 * i) = odd ? uint2{other, high} : uint2{low, other};
        }
      }
    }
  }

  LEVATTN_INLINE uint32_t pair(int r, int c) {
    return pack_pair<T>(sum_(r, c) * p_.factor, sum_(r, c + 1) * p_.factor);
  }
  LEVATTN_INLINE int row() const {
    return item_.own.position + warp_ * kWarpRows + fragment_row(0);
  }

  const Params& p_;
  Memory& shared_;
  const int warp_;
  const Turns<kWarpgroups> turns_;
  Cursor<1> own_at_;
  Place at_, sum_at_;

  Item item_;
  int tile_, head_, steps_left_;
  RowMask mask_;
  RowStats row_stats_;
  PackedFragment<T, Pass::kStreamed> factors_;
  Fragment<Pass::kResultSize> sum_;
};

}  // namespace levattn::cuda::hopper::split
