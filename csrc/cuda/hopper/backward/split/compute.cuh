// The warpgroups that compute a split backward pass. In its turn a warpgroup issues the previous
// tile's sum and this tile's products. It does the arithmetic on them during the other's turn.
#pragma once

#include "cuda/hopper/backward/split/layout.cuh"
#include "cuda/hopper/clear_rows.cuh"

namespace levattn::cuda::hopper::split {

template <class Pass, Gradient kGradient, class Variant>
class Compute {
  using T = typename Variant::T;
  using Memory = Shared<Pass>;
  using Scores = Fragment<Pass::kStreamed>;
  static constexpr bool kSumsValues = kGradient == Gradient::kDv;

 public:
  LEVATTN_INLINE Compute(const Params& params, Memory& shared, int warp)
      : p_(params), shared_(shared), warp_(warp % (Pass::kRows / kWarpRows)), turns_(warp / 4) {}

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
    if constexpr (kGradient != Gradient::kDq) {
      clear_unseen_keys(warp_, uniform(item_.seen_keys), own_operand());
    }
  }

  template <bool kAfterAnother>
  LEVATTN_INLINE void take_step() {
    turns_.take();
    if (kAfterAnother) issue_sum();
    if constexpr (kGradient == Gradient::kDq) {
      differentiate_both<kAfterAnother>();
    } else {
      differentiate_half<kAfterAnother>();
    }
    if (++head_ == item_.heads) head_ = 0, ++tile_;
    at_.advance();
  }

  template <bool kAfterAnother>
  LEVATTN_INLINE void differentiate_both() {
    const int slot = at_.slot(), first_row = warp_ / 4 * kWarpgroupRows;
    Scores s, dp;
    // The operand of the sum was given back last, so it is asked for last.
    shared_.value_ring.wait(at_);
    issue_dots<T>(dp, shared_.own_values, first_row, shared_.values[slot]);
    if (kAfterAnother) receive_sum<1>();
    shared_.qk_ring.wait(at_);
    issue_dots<T>(s, shared_.own_qk, first_row, shared_.qk[slot]);
    turns_.pass();
    const auto gradient = gradient_of_tile();
    await_products<1>(dp);
    shared_.value_ring.release(at_);
    await_products<0>(s);
    if (--steps_left_ == 0) shared_.own_ring.release(own_at_);
    gradient.compute(s, dp, [] {});
    factors_.pack(dp.x);
  }

  // The operand of one warpgroup's products is that of the other's sum.
  template <bool kAfterAnother>
  LEVATTN_INLINE void differentiate_half() {
    auto& ring = kSumsValues ? shared_.qk_ring : shared_.value_ring;
    Scores products;
    ring.wait(at_);
    issue_dots<T>(products, own_operand(), 0, streamed<!kSumsValues>(at_));
    turns_.pass();
    if (kAfterAnother) receive_sum<1>();
    if (!kSumsValues) shared_.qk_ring.wait(at_);  // for the stats
    const auto gradient = gradient_of_tile();
    await_products<0>(products);
    if (--steps_left_ == 0) shared_.own_ring.release(own_at_);

    auto& slopes = shared_.slopes[warp_];
    if constexpr (kSumsValues) {
      gradient.compute_weights(products, [&](const Scores& x) { slopes.give(slopes_at_, x); });
      ring.release(at_);
      shared_.value_ring.wait(at_);
    } else {
      ring.release(at_);
      gradient.compute_from_slopes(products, [&] { return slopes.take(slopes_at_); });
    }
    slopes_at_.advance();
    factors_.pack(products.x);
  }

  LEVATTN_INLINE auto& own_operand() const {
    if constexpr (kSumsValues) {
      return shared_.own_qk;
    } else {
      return shared_.own_values;
    }
  }

  template <bool kValues>
  LEVATTN_INLINE const auto& streamed(Cursor<Memory::kSlots> at) const {
    if constexpr (kValues) {
      return shared_.values[at.slot()];
    } else {
      return shared_.qk[at.slot()];
    }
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
      using View = typename ColumnStats<Pass::kStreamed>::template View<kSumsValues ? 4 : 0,
                                                                        kSumsValues ? 0 : 4>;
      return View(shared_.stats[at_.slot()], mask_.column);
    }
  }

  LEVATTN_INLINE void issue_sum() {
    issue_weighted_sum(sum_, factors_, streamed<kSumsValues>(sum_at_));
  }

  template <int kPending>
  LEVATTN_INLINE void receive_sum() {
    await_products<kPending>(sum_, factors_);
    (kSumsValues ? shared_.value_ring : shared_.qk_ring).release(sum_at_);
    sum_at_.advance();
  }

  // Straight from registers, since shared memory is full.
  LEVATTN_INLINE void store() {
    const Origin own = item_.own;
    store_gradient<T>(kSumsValues ? p_.dv : p_.result,
                      {own.batch, own.position + warp_ * kWarpRows, own.head}, sum_,
                      kSumsValues ? p_.call.dropout_gain : p_.call.scale);
  }

  LEVATTN_INLINE int row() const {
    return item_.own.position + warp_ * kWarpRows + fragment_row(0);
  }

  const Params& p_;
  Memory& shared_;
  const int warp_;  // among those that have different rows
  const Turns<kWarpgroups> turns_;
  Cursor<1> own_at_, slopes_at_;
  Cursor<Memory::kSlots> at_, sum_at_;

  Item item_;
  int tile_, head_, steps_left_;
  RowMask mask_;
  RowStats row_stats_;
  PackedFragment<T, Pass::kStreamed> factors_;
  Fragment<kSumsValues ? Pass::kValueSize : Pass::kHeadSize> sum_;
};

}  // namespace levattn::cuda::hopper::split
