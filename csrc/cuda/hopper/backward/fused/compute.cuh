// The warpgroups that compute the fused backward pass. Each has 64 of the keys.
//
// In its turn a warpgroup issues five products: dq, dv and dk of one step, and the scores and dp of
// the next. It does the arithmetic on those two during the other's turn. dq sums over the keys of
// both, so the warpgroup that leads computes its part a step late, when the other's ds is there.
#pragma once

#include "cuda/hopper/backward/fused/share.cuh"
#include "cuda/hopper/clear_rows.cuh"

namespace levattn::cuda::hopper::fused {

template <class Tiles, class Variant>
class Compute {
  using T = typename Variant::T;
  using Memory = Shared<Tiles>;
  using Scores = Fragment<Tiles::kQueries>;
  using Stats = typename ColumnStats<Tiles::kQueries>::template View<Variant::kExtras ? 0 : 4, 0>;
  using Dq = Fragment<kPanelColumns>;
  // With 128 queries a step, a bias fits only into the registers that dp will take.
  static constexpr bool kLateDp = Variant::kGeneral && Tiles::kQueries == 128;
  // See `reach_visible_step`. It would make the loops of the other kernels spill.
  static constexpr bool kSitsOut = !Variant::kExtras;

 public:
  LEVATTN_INLINE Compute(const Params& params, Memory& shared, int warp)
      : p_(params), shared_(shared), warp_(warp), turns_(warp / 4) {}

  LEVATTN_INLINE void run() {
    for (;; item_at_.advance()) {
      shared_.item_ring.wait(item_at_);
      if (uniform(item().heads) == 0) return;
      steps_left_ = uniform(item().steps());
      if (kSitsOut || steps_left_ == 0) dk_.clear(), dv_.clear();
      if (steps_left_ > 0) {
        open_item();
        if constexpr (kSitsOut) {
          while (reach_visible_step()) take_visible_steps();
        } else {
          take_visible_steps();
        }
        close_item();
      }
      deliver_keys();
      shared_.item_ring.release(item_at_);
    }
  }

 private:
  LEVATTN_INLINE void open_item() {
    mask_ = RowMask::read<false>(p_.call, item().batch, key());
    dq_share_ = Share::none();
    shared_.v_ring.wait(kv_at_);
    shared_.k_ring.wait(kv_at_);
    clear_unseen_keys(warp_, uniform(item().key_end - item().key_tile * kKeys),
                      shared_.k[kv_at_.slot()], shared_.v[kv_at_.slot()]);
    await_queries();
    turns_.take();
  }

  // Sits out the steps that see none of this warpgroup's keys, as at a diagonal or past the end of
  // a document. It still has its part of their dq.
  LEVATTN_INLINE bool reach_visible_step() {
#pragma unroll 1
    while (steps_left_ > 0) {
      await_queries();
      const StepNote& step = shared_.steps[q_at_.slot()];
      if (uniform(step.sight[warp_ / 4]) & StepNote::kSees) return true;
      next_dq_share_ = step.share;
      turns_.pass();
      count_step();
      ds_ = {};
      sum_products<false>([] {});
    }
    return false;
  }

  // A loop that starts at the scores would need one copy of a step, but it spills.
  LEVATTN_INLINE void take_visible_steps() {
    differentiate();
    if (!kSitsOut) dk_.clear(), dv_.clear();
#pragma unroll 1
    while (kSitsOut ? sees_next_ : steps_left_ > 0) next_step();
    sum_products<true>([] {});
  }

  LEVATTN_INLINE void next_step() {
    bool loaded;
    sum_products<true>([&] {
      loaded = shared_.q_ring.has(q_at_.next()) & shared_.d_out_ring.has(d_out_at_.next());
    });
    if (!loaded) [[unlikely]] {
      await_queries();
    }
    differentiate();
  }

  LEVATTN_INLINE void close_item() {
    turns_.pass();
    if (leads()) {
      turns_.take();
      Dq dq;
      issue_dq(dq);
      turns_.pass();
      await_products<0>(dq);
      shared_.k_ring.release(kv_at_);
      shared_.ds_read.arrive_as_warp();
      await_buffer();
      fill(dq.x, next_dq_share_, p_.call.scale);
      hand_over();
    } else {
      shared_.k_ring.release(kv_at_);
      turns_.take();
      turns_.pass();
    }
    kv_at_.advance();
  }

  // Takes the turn and keeps it. In an item's first step the leader has no dq yet. It computes one
  // from whatever is there and drops it, because a branch around a product makes ptxas serialise
  // all of them.
  template <bool kVisible, class Meanwhile>
  LEVATTN_INLINE void sum_products(Meanwhile meanwhile) {
    if (!leads()) {
      dq_share_ = next_dq_share_;
      write_ds();
    }
    turns_.take();
    if (!leads()) publish_shared_writes();  // both halves of ds, for both warpgroups
    Dq dq;
    issue_dq(dq);
    const bool buffer_free = shared_.share_ready[share_at_.slot()].passed(share_at_.lap());
    if constexpr (kVisible) {
      issue_weighted_sum(dv_, weights_, shared_.d_out[d_out_at_.slot()]);
      issue_weighted_sum(dk_, ds_, shared_.q[q_at_.slot()]);
    }
    await_products<kVisible ? 2 : 0>(dq);
    if (dq_share_.exists()) shared_.ds_read.arrive_as_warp();
    meanwhile();
    // Each branch here delays the tensor cores, so the usual case has its own.
    if (buffer_free & dq_share_.exists() & !dq_share_.last()) [[likely]] {
      fill_floats(shared_.shares[share_at_.slot()], warp_, dq.x);
      hand_over();
    } else if (dq_share_.exists()) {
      if (!buffer_free) await_buffer();
      fill(dq.x, dq_share_, p_.call.scale);
      hand_over();
    }
    if (leads()) write_ds();
    dq_share_ = next_dq_share_;
    // ptxas hands no register on to another product until all have finished.
    if constexpr (kVisible) await_products<0>(dv_, weights_, dk_, ds_);
    shared_.d_out_ring.release(d_out_at_.advance());
    shared_.q_ring.release(q_at_.advance());
  }

  LEVATTN_INLINE void await_queries() {
    shared_.q_ring.wait(q_at_);
    shared_.d_out_ring.wait(d_out_at_);
  }

  LEVATTN_INLINE void count_step() {
    if (--steps_left_ == 0) shared_.v_ring.release(kv_at_);
  }

  // Ends the turn, and leaves the weights and ds of the step.
  LEVATTN_INLINE void differentiate() {
    const StepNote& step = shared_.steps[q_at_.slot()];
    next_dq_share_ = step.share;
    const int first_query = step.first_query, sight = step.sight[warp_ / 4];
    const auto locate = [&] { return KeyPlace::of(item().batch, step.head, key()); };
    const auto gradient = score_gradient<Tiles::kQueries>(
        logits<Variant>(p_.call, p_.scale, mask_, {first_query, step.partial}, locate),
        Stats(shared_.stats[q_at_.slot()], mask_.column), p_.query_factors);

    Scores s, dp;
    const auto issue_dp = [&] {
      issue_dots<T>(dp, shared_.v[kv_at_.slot()], first_row(), shared_.d_out[d_out_at_.slot()]);
    };
    issue_dots<T>(s, shared_.k[kv_at_.slot()], first_row(), shared_.q[q_at_.slot()]);
    turns_.pass();
    if (!kLateDp) issue_dp();
    await_products<kLateDp ? 0 : 1>(s);
    gradient.shape(s);
    if (kLateDp) pin(s), issue_dp();
    gradient.finish(s, dp, [&] {
      // This wait returns at once. As a branch, it keeps ptxas from moving the wait for dp above
      // the exponentials.
      pin(s);
      shared_.q_ring.wait(q_at_);
      await_products<0>(dp);
    });
    count_step();
    if (kSitsOut) sees_next_ = uniform(sight) & StepNote::kSeesNext;
    weights_.pack(s.x);
    if (Variant::kGeneral && p_.bias_sums.data) {
      locate().add_to_lines(p_.bias_sums, p_.call.shape, first_query, dp);
    }
    ds_.pack(dp.x);
    if (Variant::kGeneral && p_.d_bias.data) {
      locate().store_transposed(p_.d_bias, p_.call.shape, first_query, ds_);
    }
  }

  LEVATTN_INLINE void issue_dq(Dq& dq) {
    const int query_panel = Tiles::kPanels == 1 ? warp_ / 4 : 0;
    const int key_panel = Tiles::kPanels == 1 ? 0 : warp_ / 4;
    issue_transposed<T>(dq, shared_.ds, query_panel, shared_.k[kv_at_.slot()], key_panel);
  }

  LEVATTN_INLINE void write_ds() {
    static_assert(Tiles::kDOutSlots == 2, "the slot stands in for the step's parity");
    shared_.ds_read.wait(d_out_at_.slot() ^ 1);
    LEVATTN_UNROLLED(panel, shared_.ds.kPanels) {
      store_panel_rows(shared_.ds.address(panel, warp_ * kWarpRows), ds_.x + 16 * panel);
    }
  }

  LEVATTN_INLINE void deliver_keys() {
    const Share share = Share::of_keys(item());
    const bool paired = uniform(item().parts) == 1;
    LEVATTN_UNROLLED(i, Tiles::kKeyShares) {
      const bool of_dv = i < Tiles::kPanels;
      float* values = (of_dv ? dv_ : dk_).panel(i % Tiles::kPanels);
      if (!paired || i % 2 == 0) await_buffer();
      fill(values, share, of_dv ? p_.call.dropout_gain : p_.call.scale, paired ? i % 2 : 0);
      if (!paired || i % 2 == 1) hand_over();
    }
  }

  LEVATTN_INLINE void await_buffer() {
    shared_.share_ready[share_at_.slot()].wait(share_at_.lap());
  }

  LEVATTN_INLINE void fill(float* values, Share share, float factor, int half = 0) {
    const int slot = share_at_.slot();
    fill_share<T>(shared_.shares[slot], warp_, values, share, factor, half);
    if (share.last() && !share.first()) discard_sum(p_.work.sums + shared_.share_places[slot]);
  }

  LEVATTN_INLINE void hand_over() {
    shared_.share_filled[share_at_.advance().slot()].arrive_as_warp();
  }

  LEVATTN_INLINE const Item& item() const { return shared_.items[item_at_.slot()]; }
  LEVATTN_INLINE bool leads() const { return warp_ < 4; }
  LEVATTN_INLINE int first_row() const { return warp_ / 4 * kWarpgroupRows; }
  LEVATTN_INLINE int key() const {
    return item().key_tile * kKeys + warp_ * kWarpRows + fragment_row(0);
  }

  const Params& p_;
  Memory& shared_;
  const int warp_;
  const Turns<kWarpgroups> turns_;
  Cursor<Memory::kItemSlots> item_at_;
  Cursor<Tiles::kKvSlots> kv_at_;
  Cursor<Tiles::kQSlots> q_at_;
  Cursor<Tiles::kDOutSlots> d_out_at_;
  Cursor<Memory::kShareSlots> share_at_;

  int steps_left_;
  bool sees_next_;
  Share dq_share_, next_dq_share_;
  RowMask mask_;
  PackedFragment<T, Tiles::kQueries> weights_, ds_;
  Fragment<Tiles::kHeadSize> dk_, dv_;
};

}  // namespace levattn::cuda::hopper::fused
