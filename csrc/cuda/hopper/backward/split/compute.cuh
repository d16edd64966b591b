// The warpgroups that compute a split backward pass. In its turn a warpgroup issues the previous
// tile's sum and this tile's products. It does the arithmetic on them during the other's turn.
#pragma once

#include "cuda/attention/own_stats.cuh"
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
      if (steps_left_ == 0) return await_partner();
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
    tile_ = head_ = 0;
    shared_.own_ring.wait(own_at_);
    if constexpr (Pass::kOwnsQueries) {
      make_stats();
    } else {
      clear_unseen_keys(warp_, uniform(item_.seen_keys), own_operand());
    }
    sum_.clear();
  }

  // Loads from global memory are slow here, so a block sums only its own columns, and takes d_out
  // from shared memory.
  LEVATTN_INLINE void make_stats() {
    const Shape& shape = p_.call.shape;
    const Origin at[2] = {own_rows().own_row(0), own_rows().own_row(1)};
    const auto d_out = [&](int r, int column, int64_t) {
      return shared_.own_values.piece(warp_ * kWarpRows + fragment_row(r), column);
    };
    row_stats_ = stats_from(shape, p_.arrays, at, [&](float (&deltas)[2]) {
      sum_deltas<T, Pass::kValueSize>(shape, p_.arrays, at, Memory::OwnValues::first_column(),
                                      d_out, deltas);
      if constexpr (Pass::kPaired) {
        Scores both{{deltas[0], deltas[1]}};
        halves<true>().send(both, swaps() - 1);
        halves<true>().add_to(both, swaps() - 1);
        deltas[0] = both.x[0], deltas[1] = both.x[1];
      }
    });
    store_stats(row_stats_, shape, p_.arrays.stats, own_rows(), p_.extent.positions);
    // That store has used the sum, as a product does in a step.
    if constexpr (Pass::kPaired) halves<true>().release();
  }

  // Of `halves<true>`, before this step's. Each item of queries starts with one for its deltas.
  LEVATTN_INLINE uint32_t swaps() const {
    return step_ + (Pass::kOwnsQueries ? own_at_.count() + 1 : 0);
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
    ++step_;
  }

  template <bool kAfterAnother>
  LEVATTN_INLINE void differentiate_both() {
    const int first_row = warp_ / 4 * kWarpgroupRows;
    Scores s, dp;
    // The operand of the sum was given back last, so it is asked for last.
    issue_dots<T>(dp, shared_.own_values, first_row, await_streamed<true>());
    if (kAfterAnother) receive_sum<1>();
    issue_dots<T>(s, shared_.own_qk, first_row, await_streamed<false>());
    turns_.pass();
    const auto gradient = gradient_of_tile();
    await_products<1>(dp);
    release<true>(step_);
    if constexpr (Pass::kPaired) halves<true>().send(dp, swaps());
    await_products<0>(s);
    if (--steps_left_ == 0) shared_.own_ring.release(own_at_);
    if constexpr (Pass::kPaired) {
      halves<false>().send(s, step_);
      halves<true>().add_to(dp, swaps());
      halves<false>().add_to(s, step_);
    }
    gradient.compute(s, dp, [] {});
    factors_.pack(dp.x);
  }

  // The operand of one warpgroup's products is that of the other's sum. Each waits only for its
  // own, as the turn tells it that the other's has come.
  template <bool kAfterAnother>
  LEVATTN_INLINE void differentiate_half() {
    const auto& operand = await_streamed<!kSumsValues>();
    const auto gradient = gradient_of_tile();
    Scores products;
    issue_dots<T>(products, own_operand(), 0, operand);
    turns_.pass();
    if (kAfterAnother) receive_sum<1>();
    await_products<0>(products);
    if (--steps_left_ == 0) shared_.own_ring.release(own_at_);
    if constexpr (Pass::kPaired) {
      halves<!kSumsValues>().send(products, step_);
      halves<!kSumsValues>().add_to(products, step_);
    }

    if constexpr (kSumsValues) {
      slopes_ = gradient.compute_weights(products);
      release<false>(step_);  // only now, as the stats go with it
    } else {
      release<true>(step_);
      gradient.compute_from_slopes(products, [&] { return shared_.slopes[warp_].take(step_); });
    }
    factors_.pack(products.x);
  }

  template <bool kValues>
  LEVATTN_INLINE auto& halves() const {
    return (kValues ? shared_.cotangents : shared_.scores)[warp_];
  }

  LEVATTN_INLINE void release_halves() const {
    if constexpr (Pass::kPaired) {
      if (kGradient != Gradient::kDv) halves<true>().release();
      if (kGradient != Gradient::kDk) halves<false>().release();
    }
  }

  LEVATTN_INLINE void await_partner() const {
    if constexpr (Pass::kPaired) {
      if (kGradient != Gradient::kDv) halves<true>().await_taken(swaps() - Pass::kOwnsQueries);
      if (kGradient != Gradient::kDk) halves<false>().await_taken(step_);
    }
  }

  LEVATTN_INLINE auto& own_operand() const {
    if constexpr (kSumsValues) {
      return shared_.own_qk;
    } else {
      return shared_.own_values;
    }
  }

  template <bool kValues>
  LEVATTN_INLINE const auto& await_streamed() {
    shared_.ring.wait(Memory::template place<kValues>(step_));
    return shared_.template streamed<kValues>(step_);
  }

  template <bool kValues>
  LEVATTN_INLINE void release(uint32_t step) {
    shared_.ring.release(Memory::template place<kValues>(step));
  }

  LEVATTN_INLINE auto gradient_of_tile() const {
    const int head = Pass::kOwnsQueries ? own_rows().head : item_.first_head + head_;
    const auto locate = [=, this] {
      return Place<Pass::kOwnsQueries>::of(item_.own.batch, head, row());
    };
    return score_gradient<Pass::kStreamed>(
        logits<Variant>(p_.call, p_.scale, mask_, item_.template at<Pass>(tile_, p_.lists), locate),
        stats(), p_.arrays.query_factors);
  }

  LEVATTN_INLINE auto stats() const {
    if constexpr (Pass::kOwnsQueries) {
      return row_stats_;
    } else {
      constexpr int kAhead = std::min(4, Pass::kStreamed / 16);
      using View = typename ColumnStats<Pass::kStreamed>::template View<kSumsValues ? kAhead : 0,
                                                                        kSumsValues ? 0 : kAhead>;
      return View(shared_.stats[Memory::template place<false>(step_).slot()], mask_.column);
    }
  }

  // The warpgroup for dv has the more arithmetic, so it hands over its slopes while the sum runs.
  LEVATTN_INLINE void issue_sum() {
    issue_weighted_sum(sum_, factors_, shared_.template streamed<kSumsValues>(step_ - 1));
    if constexpr (kSumsValues) shared_.slopes[warp_].give(slopes_);
    release_halves();
  }

  template <int kPending>
  LEVATTN_INLINE void receive_sum() {
    await_products<kPending>(sum_, factors_);
    release<kSumsValues>(step_ - 1);
  }

  // Straight from registers, since shared memory is full.
  LEVATTN_INLINE void store() {
    const Array result =
        Pass::kOwnsQueries ? p_.dq_parts.written(p_.result, item_.part) : p_.result;
    store_gradient<T>(kSumsValues ? p_.dv : result, own_rows(), sum_,
                      kSumsValues ? p_.call.dropout_gain : p_.call.scale,
                      Memory::OwnQk::first_column());
  }

  // Where the warp's rows start.
  LEVATTN_INLINE Origin own_rows() const { return p_.extent.row(item_.own, warp_ * kWarpRows); }
  LEVATTN_INLINE int row() const { return own_rows().position + fragment_row(0); }

  const Params& p_;
  Memory& shared_;
  const int warp_;  // among those that have different rows
  const Turns<kWarpgroups> turns_;
  Cursor<1> own_at_;
  uint32_t step_ = 0;  // counted through all items

  Item item_;
  int tile_, head_, steps_left_;
  RowMask mask_;
  RowStats row_stats_;
  Scores slopes_;
  PackedFragment<T, Pass::kStreamed> factors_;
  Fragment<kSumsValues ? Pass::kValueSize : Pass::kHeadSize> sum_;
};

}  // namespace levattn::cuda::hopper::split
