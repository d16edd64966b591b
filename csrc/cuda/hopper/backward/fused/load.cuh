// The warp that feeds the fused backward kernel. It claims an item only when it has asked for the
// last of the one before, so items start in nearly the order of the queue.
#pragma once

#include "cuda/hopper/backward/fused/visits.cuh"

namespace levattn::cuda::hopper::fused {

template <class Tiles, class Variant>
class Loader {
  using Memory = Shared<Tiles>;

 public:
  LEVATTN_INLINE Loader(const Params& params, Memory& shared) : p_(params), shared_(shared) {}

  // A whole warp runs this. It first waits for `prepare`, which the opening follows.
  LEVATTN_INLINE void run() {
    const LateStats& late = p_.work.late;
    if (late.blocks) {
      await_count(&late.opening->warps, late.opening_warps());
    } else {
      await_previous_kernel();
    }
    const int first = lane_index() == 0 ? p_.queue.claim_alone(Cursor<1>{}) : 0;
    const Schedule schedule = make_schedule(p_.call.shape, p_.work, p_.queue.blocks);
    shared_.known_rounds = late.blocks ? late.opening->rounds : INT_MAX;
    const int index = uniform(first);
    if (!elect_one()) return;
    load_items(schedule, index);
    // So that `finish_stats` has ended when this kernel has. A guest must not stay for that.
    if (blockIdx.x == 0) await_previous_kernel();
  }

 private:
  LEVATTN_INLINE void load_items(const Schedule& schedule, int index) {
    Cursor<Memory::kItemSlots> item_at;
    for (;; index = p_.queue.claim_alone(item_at)) {
      Item& item = shared_.items[item_at.slot()];
      item = schedule.item<Variant::kGeneral>(p_.call.shape, p_.work, index);
      shared_.item_ring.claim(item_at).arrive();
      if (item.heads == 0) return;
      if (item.steps() > 0) load_item(item);
      item_at.advance();
      shared_.item_ring.claim(item_at);  // before the queue's item, which would only wait
    }
  }

  LEVATTN_INLINE void await_stats(const Item& item) {
    if (shared_.known_rounds == INT_MAX) return;
    const int round = item.stats_round(p_.work);
    if (round < shared_.known_rounds) return;
    await_count(p_.work.late.rounds + round, LateStats::kRoundComplete);
    shared_.known_rounds = round + 1;
  }

  // The loads are in the order in which their slots come free.
  LEVATTN_INLINE void load_item(const Item& item) {
    const Origin keys{item.batch, item.key_tile * kKeys, item.key_head};
    prefetch_tile<typename Memory::Keys>(p_.inputs.k, keys);
    prefetch_tile<typename Memory::Keys>(p_.inputs.v, keys);
    await_stats(item);
    load_step(item, 0);
    load_tile(shared_.v[kv_at_.slot()], p_.inputs.v, keys, shared_.v_ring.claim(kv_at_));
    load_tile(shared_.k[kv_at_.slot()], p_.inputs.k, keys, shared_.k_ring.claim(kv_at_));
    kv_at_.advance();
#pragma unroll 1
    for (int index = 1; index < item.steps(); ++index) load_step(item, index);
  }

  LEVATTN_INLINE void load_step(const Item& item, int index) {
    const Step step = Step::of(item, index);
    const int next_tile = index + 1 < item.steps() ? Step::of(item, index + 1).tile : -1;
    const auto sight = [&](int half) -> uint8_t {
      return item.sees(half, step.tile) * StepNote::kSees +
             item.sees(half, next_tile) * StepNote::kSeesNext;
    };
    const Visit visit = Visit::of<Tiles::kQueries, Variant::kIrregular>(p_.work, item, step);
    const Origin at{item.batch, visit.tile * Tiles::kQueries, step.head};
    auto& stats = shared_.stats[q_at_.slot()];
    Barrier& loaded = shared_.q_ring.claim(q_at_);
    shared_.steps[q_at_.slot()] = {
        at.position, at.head, visit.share, visit.partial, {sight(0), sight(1)}};
    load_tile(shared_.q[q_at_.slot()], p_.inputs.q, at, loaded, sizeof(stats));
    load_stats(stats, p_.stats, p_.call.shape, at, loaded);
    prefetch_tile<typename Memory::Queries>(p_.inputs.d_out, at);  // its slot comes free later
    load_tile(shared_.d_out[d_out_at_.slot()], p_.inputs.d_out, at,
              shared_.d_out_ring.claim(d_out_at_));
    q_at_.advance();
    d_out_at_.advance();
  }

  const Params& p_;
  Memory& shared_;
  Cursor<Tiles::kKvSlots> kv_at_;
  Cursor<Tiles::kQSlots> q_at_;
  Cursor<Tiles::kDOutSlots> d_out_at_;
};

}  // namespace levattn::cuda::hopper::fused
