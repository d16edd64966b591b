// The warp that feeds the fused backward kernel. It claims an item only when it has asked for the
// last of the one before, so items start in nearly the order of the queue.
#pragma once

#include "cuda/hopper/backward/fused/layout.cuh"

namespace levattn::cuda::hopper::fused {

template <class Tiles, class Variant>
class Loader {
  using Memory = Shared<Tiles>;

 public:
  LEVATTN_INLINE Loader(const Params& params, Memory& shared) : p_(params), shared_(shared) {}

  // One thread runs this.
  LEVATTN_INLINE void run() {
    Cursor<Memory::kItemSlots> item_at;
    int index = p_.queue.claim_alone(item_at);
    await_previous_kernel();  // which makes the totals, the visits and the stats
    const Schedule schedule = Schedule::of(p_.call.shape, p_.work, p_.queue.blocks);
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

 private:
  // The loads are in the order in which their slots come free.
  LEVATTN_INLINE void load_item(const Item& item) {
    const Origin keys{item.batch, item.key_tile * kKeys, item.key_head};
    prefetch_tile<typename Memory::Keys>(p_.k, keys);
    prefetch_tile<typename Memory::Keys>(p_.v, keys);
    load_step(item, Step::of(item, 0));
    load_tile(shared_.v[kv_at_.slot()], p_.v, keys, shared_.v_ring.claim(kv_at_));
    load_tile(shared_.k[kv_at_.slot()], p_.k, keys, shared_.k_ring.claim(kv_at_));
    kv_at_.advance();
#pragma unroll 1
    for (int index = 1; index < item.steps(); ++index) load_step(item, Step::of(item, index));
  }

  LEVATTN_INLINE void load_step(const Item& item, Step step) {
    const Visit visit = Visit::of<Tiles::kQueries, Variant::kIrregular>(p_.work, item, step);
    const Origin at{item.batch, visit.tile * Tiles::kQueries, step.head};
    auto& stats = shared_.stats[q_at_.slot()];
    Barrier& loaded = shared_.q_ring.claim(q_at_);
    shared_.steps[q_at_.slot()] = {at.position, at.head, visit.share, visit.partial};
    load_tile(shared_.q[q_at_.slot()], p_.q, at, loaded, sizeof(stats));
    load_stats(stats, p_.stats, p_.call.shape, at, loaded);
    prefetch_tile<typename Memory::Queries>(p_.d_out, at);  // its slot comes free later
    load_tile(shared_.d_out[d_out_at_.slot()], p_.d_out, at, shared_.d_out_ring.claim(d_out_at_));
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
