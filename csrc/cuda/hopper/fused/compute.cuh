// The warpgroups that compute the fused backward pass. Each has 64 of the keys. They meet once a
// step, because dq sums over the keys of both.
#pragma once

#include "cuda/hopper/fused/share.cuh"

namespace levattn::cuda::hopper::fused {

template <class Tiles, class Variant>
class Compute {
  using T = typename Variant::T;
  using Memory = Shared<Tiles>;
  using Scores = Fragment<Tiles::kQueries>;
  using Packed = PackedFragment<T, Tiles::kQueries>;

 public:
  LEVATTN_INLINE Compute(const Params& params, Memory& shared, int warp)
      : p_(params), shared_(shared), warp_(warp), turns_(warp / 4) {}

  LEVATTN_INLINE void run() {
    for (Cursor<Memory::kItemSlots> item_at;; item_at.advance()) {
      shared_.item_ring.wait(item_at);
      const Item& item = shared_.items[item_at.slot()];
      if (uniform(item.heads) == 0) return;
      dk_.clear();
      dv_.clear();
      if (const int steps = uniform(item.steps()); steps > 0) visit_queries(item, steps);
      deliver_keys(item);
      shared_.item_ring.release(item_at);
    }
  }

 private:
  LEVATTN_INLINE void visit_queries(const Item& item, int steps) {
    const Call& call = p_.call;
    mask_ = RowMask::read(call.plan.kv_spans, call.shape.kv_len, call.plan.scattered, item.batch,
                          key(item));
    shared_.v_ring.wait(kv_at_);
    shared_.k_ring.wait(kv_at_);
    Step step(item);
#pragma unroll 1
    for (; steps > 0; --steps, step.advance(item)) take_step(item, step, steps == 1);
    kv_at_.advance();
  }

  LEVATTN_INLINE void take_step(const Item& item, Step step, bool last) {
    const auto &k = shared_.k[kv_at_.slot()], &v = shared_.v[kv_at_.slot()];
    const auto &q = shared_.q[q_at_.slot()], &d_out = shared_.d_out[d_out_at_.slot()];
    const int warpgroup = warp_ / 4;

    Scores s, dp;
    shared_.q_ring.wait(q_at_);
#ifndef NOTURNS
    turns_.take();
#endif
    issue_dots<T>(s, k, warpgroup * kWarpgroupRows, q);
    shared_.d_out_ring.wait(d_out_at_);
    issue_dots<T>(dp, v, warpgroup * kWarpgroupRows, d_out);
#ifndef NOTURNS
    turns_.pass();
#endif
    await_products<1>(s);
    const ScoreGradient<Variant::kExtras, Tiles::kQueries, TilePlace<false>,
                        ColumnStats<Tiles::kQueries>>
        gradient{p_.call, p_.scale, mask_,
                 {item.batch, step.head, key(item), step.tile * Tiles::kQueries},
                 shared_.stats[q_at_.slot()]};
    gradient.compute(s, dp, [&] {
      // This wait is also the branch that keeps ptxas from awaiting dp before the exponentials.
      pin(s);
      shared_.ds_read.wait(ds_parity() ^ 1);
      await_products<0>(dp);
    });
    if (last) shared_.v_ring.release(kv_at_);

    Packed weights, ds;
    weights.pack(s.x);
    ds.pack(dp.x);
#ifdef EARLYDV
    issue_weighted_sum(dv_, weights, d_out);
    publish_ds(ds);
#else
    publish_ds(ds);
    issue_weighted_sum(dv_, weights, d_out);
#endif
    issue_weighted_sum(dk_, ds, q);

    Fragment<kPanelColumns> dq;
    shared_.ds_written.wait(ds_parity());
    const bool by_columns = Tiles::kPanels == 2;
    issue_transposed<T>(dq, shared_.ds, by_columns ? 0 : warpgroup, k, by_columns ? warpgroup : 0);
    await_products<2>(dv_, weights);
    shared_.d_out_ring.release(d_out_at_);
    await_products<1>(dk_, ds);
    shared_.q_ring.release(q_at_);
    const Turn turn = Turn::at_query_tile(item, step.tile);
    await_products<0>(dq);
    shared_.ds_read.arrive_as_warp();
    if (last) shared_.k_ring.release(kv_at_);
    q_at_.advance();
    d_out_at_.advance();
    deliver(dq.x, turn, p_.call.scale);
  }

  LEVATTN_INLINE void publish_ds(const Packed& ds) {
    LEVATTN_UNROLLED(panel, shared_.ds.kPanels) {
      store_panel_rows(shared_.ds.address(panel, warp_ * kWarpRows), ds.x + 16 * panel);
    }
    publish_shared_writes();
    shared_.ds_written.arrive_as_warp();
  }

  LEVATTN_INLINE void deliver_keys(const Item& item) {
    const Turn turn = Turn::at_keys(item);
    LEVATTN_UNROLLED(i, Tiles::kPanels) deliver(dv_.panel(i), turn, p_.call.dropout_gain);
    LEVATTN_UNROLLED(i, Tiles::kPanels) deliver(dk_.panel(i), turn, p_.call.scale);
  }

  LEVATTN_INLINE void deliver(float* values, Turn turn, float factor) {
    const int slot = share_at_.slot();
    shared_.share_ready[slot].wait(share_at_.lap());
    fill_share<T>(shared_.shares[slot], warp_, values, turn, factor);
    shared_.share_filled[slot].arrive_as_warp();
    share_at_.advance();
  }

  LEVATTN_INLINE int key(const Item& item) const {
    return item.key_tile * kKeys + warp_ * kWarpRows + fragment_row(0);
  }
  // Both change once a step.
  LEVATTN_INLINE uint32_t ds_parity() const {
    static_assert(Tiles::kDOutSlots == 2);
    return d_out_at_.slot();
  }

  const Params& p_;
  Memory& shared_;
  const int warp_;
  const Turns<kWarpgroups> turns_;
  Cursor<Tiles::kKvSlots> kv_at_;
  Cursor<Tiles::kQSlots> q_at_;
  Cursor<Tiles::kDOutSlots> d_out_at_;
  Cursor<Memory::kShareSlots> share_at_;

  RowMask mask_;
  Fragment<Tiles::kHeadSize> dk_, dv_;
};

}  // namespace levattn::cuda::hopper::fused
