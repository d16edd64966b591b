// The warpgroups that compute a split backward pass. In its turn a warpgroup issues the previous
// tile's sum and this tile's products. It does the arithmetic on them during the other's turn.
#pragma once

#include "cuda/hopper/backward/split/layout.cuh"
#include "cuda/hopper/clear_rows.cuh"

namespace levattn::cuda::hopper::split {

template <class Pass, class Variant>
class Compute {
  using T = typename Variant::T;
  using Memory = Shared<Pass>;

 public:
  LEVATTN_INLINE Compute(const Params& params, Memory& shared, int warp)
      : p_(params), shared_(shared), warp_(warp), turns_(warp / 4) {}

  LEVATTN_INLINE void run() {
    for (Cursor<Memory::kItemSlots> item_at;; item_at.advance(), own_at_.advance()) {
      shared_.item_ring.wait(item_at);
      item_ = shared_.items[item_at.slot()];
      shared_.item_ring.release(item_at);
      steps_left_ = uniform(item_.tiles.count * item_.heads);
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
    mask_ = RowMask::read<Pass::kOwnsQueries>(call, item_.own.batch, row());
    if constexpr (Pass::kOwnsQueries) {
      row_stats_ = RowStats::read(p_.stats, call.shape, item_.own.batch, item_.own.head, row());
    }
    tile_ = head_ = 0;
    sum_.clear();
    shared_.own_ring.wait(own_at_);
    // The weights alone need no such care: the mask overwrites their scores.
    if constexpr (!Pass::kOwnsQueries && !Pass::kSumsValues) {
      clear_unseen_keys(warp_, uniform(item_.seen_keys), shared_.own_qk, shared_.own_values);
    }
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
    shared_.qk_ring.wait(at_);
    issue_dots<T>(s, shared_.own_qk, first_row, shared_.qk[slot]);
    turns_.pass();
    if constexpr (Pass::kSumsValues) {
      if (kAfterAnother) receive_sum<1>();
      shared_.value_ring.wait(at_);  // for the stats
    }
    const auto gradient = gradient_of_tile();
    if constexpr (Pass::kSumsValues) {
      await_products<0>(s);
      shared_.qk_ring.release(at_);
    } else {
      await_products<1>(dp);
      shared_.value_ring.release(at_);
      await_products<0>(s);
    }
    if (--steps_left_ == 0) shared_.own_ring.release(own_at_);

    if constexpr (Pass::kSumsValues) {
      gradient.compute_weights(s);
      factors_.pack(s.x);
    } else {
      gradient.compute(s, dp, [] {});
      factors_.pack(dp.x);
    }
    if (++head_ == item_.heads) head_ = 0, ++tile_;
    at_.advance();
  }

  LEVATTN_INLINE auto gradient_of_tile() const {
    const int head = Pass::kOwnsQueries ? item_.own.head : item_.first_head + head_;
    const auto locate = [=, this] {
      return Place<Pass::kOwnsQueries>::of(item_.own.batch, head, row());
    };
    return score_gradient<Pass::kStreamed>(
        logits<Variant>(p_.call, p_.scale, mask_, item_.template at<Pass, Variant>(tile_), locate),
        stats(), p_.query_factors);
  }

  LEVATTN_INLINE auto stats() const {
    if constexpr (Pass::kOwnsQueries) {
      return row_stats_;
    } else {
      constexpr int kAhead = std::min(Pass::kStreamed / 16, 4);
      using View =
          typename ColumnStats<Pass::kStreamed>::template View<kAhead,
                                                               Pass::kSumsValues ? 0 : kAhead>;
      return View(shared_.stats[at_.slot()], mask_.column);
    }
  }

  LEVATTN_INLINE void issue_sum() {
    if constexpr (Pass::kSumsValues) {
      issue_weighted_sum(sum_, factors_, shared_.values[sum_at_.slot()]);
    } else {
      issue_weighted_sum(sum_, factors_, shared_.qk[sum_at_.slot()]);
    }
  }

  template <int kPending>
  LEVATTN_INLINE void receive_sum() {
    await_products<kPending>(sum_, factors_);
    (Pass::kSumsValues ? shared_.value_ring : shared_.qk_ring).release(sum_at_);
    sum_at_.advance();
  }

  // Straight from registers, since shared memory is full.
  LEVATTN_INLINE void store() {
    const Origin own = item_.own;
    store_gradient<T>(p_.result, {own.batch, own.position + warp_ * kWarpRows, own.head}, sum_,
                      p_.factor);
  }

  LEVATTN_INLINE int row() const {
    return item_.own.position + warp_ * kWarpRows + fragment_row(0);
  }

  const Params& p_;
  Memory& shared_;
  const int warp_;
  const Turns<kWarpgroups> turns_;
  Cursor<1> own_at_;
  Cursor<Memory::kSlots> at_, sum_at_;

  Item item_;
  int tile_, head_, steps_left_;
  RowMask mask_;
  RowStats row_stats_;
  PackedFragment<T, Pass::kStreamed> factors_;
  Fragment<Pass::kResultSize> sum_;
};

}  // namespace levattn::cuda::hopper::split
