// How blocks add up a tile of a gradient, with no pass to zero it before or to round it after.
//
// A tile of dq has a share from each key tile that visits it. A tile of dk or dv has one from each
// part of its group. The shares have consecutive ranks, and a counter says how many are in:
//   - The first stores its floats, and counts for all lower ranks too, so that no other has to look
//     up where the ranks start.
//   - Those in the middle add theirs once the first is in, or in their turn if deterministic.
//   - The last waits for all the others, loads their sum, adds its own, and stores the 16-bit
//   result.
// A tile with one share never exists as floats.
//
// The computing warps only fill buffers. Each buffer has a thread of its own that does the waiting
// and the copies.
#pragma once

#include "cuda/hopper/backward/fused/layout.cuh"
#include "cuda/hopper/ptx/stmatrix.cuh"

namespace levattn::cuda::hopper::fused {

LEVATTN_INLINE float4& own_floats(ShareBuffer& buffer, int warp, int i) {
  return buffer.x[i / 4][warp][i % 4][lane_index()];
}

LEVATTN_INLINE void fill_floats(ShareBuffer& buffer, int warp, const float* x) {
  LEVATTN_UNROLLED(i, 8) {
    own_floats(buffer, warp, i) = {x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
  }
}

// A warp's result overwrites the start of its own floats, and the results of all warps then lie
// side by side as two panels of 64 rows. That leaves room for another result in the second `half`,
// if neither needs floats.
template <class T>
LEVATTN_INLINE void fill_share(ShareBuffer& buffer, int warp, float* values, Share share,
                               float factor, int half) {
  if (!share.last()) {
    fill_floats(buffer, warp, values);
  } else {
    if (!share.first()) {
      LEVATTN_UNROLLED(i, 8) {
        const float4 sum = own_floats(buffer, warp, i);
        values[4 * i] += sum.x;
        values[4 * i + 1] += sum.y;
        values[4 * i + 2] += sum.z;
        values[4 * i + 3] += sum.w;
      }
      __syncwarp();
    }
    LEVATTN_UNROLLED(i, 32) values[i] *= factor;
    store_panel_rows<T>(shared_address(buffer.x[half][warp]), values);
  }
}

// A sum that has been loaded for the last time need not be written back from L2. Each computing
// thread drops one line of it.
LEVATTN_INLINE void discard_sum(const ShareBuffer* sum) {
  const char* line = reinterpret_cast<const char*>(sum) + threadIdx.x % (32 * kWarps) * 128;
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

template <class Tiles, class Variant>
class Sender {
  using Memory = Shared<Tiles>;

 public:
  LEVATTN_INLINE Sender(const Params& params, Memory& shared, int slot)
      : p_(params), shared_(shared), slot_(slot) {}

  // One thread runs this. An item's shares are numbered: one for each step, then those of its keys.
  LEVATTN_INLINE void run() {
    Cursor<Memory::kItemSlots> item_at;
    for (int index = slot_;; item_at.advance()) {
      shared_.item_ring.wait(item_at);
      const Item& item = shared_.items[item_at.slot()];
      if (item.heads == 0) break;
      const int shares = item.steps() + Tiles::kKeyShares / key_panels_per_buffer(item);
#pragma unroll 1
      for (; index < shares; index += Memory::kShareSlots) send(item, index);
      index -= shares;
      shared_.item_ring.release_alone(item_at);
    }
    settle();
    wait_stores_read();
  }

 private:
  LEVATTN_INLINE void send(const Item& item, int index) {
    const bool of_keys = index >= item.steps();
    const Step step = of_keys ? Step{} : Step::of(item, index);
    const Visit visit =
        of_keys ? Visit{} : Visit::of<Tiles::kQueries, Variant::kIrregular>(p_.work, item, step);
    const int key_share = index - item.steps();
    const Shape& shape = p_.call.shape;
    const auto [place, rank] =
        of_keys ? Ticket::of_keys(shape, p_.work, item, key_share, Tiles::kKeyShares)
                : Ticket::of_queries(shape, p_.work, item, step.head, visit);
    const Share share = of_keys ? Share::of_keys(item) : visit.share;
    if (!share.last()) return send_floats(place, rank, share.first());

    offer_with_sum(place, share.first() ? 0 : rank);
    await_filled();
    if (of_keys) {
      const int panels = key_panels_per_buffer(item);
      for (int half = 0; half < panels; ++half) {
        const int panel = key_share * panels + half;
        store_result(panel < Tiles::kPanels ? p_.dv : p_.dk,
                     {item.batch, item.key_tile * kKeys, item.key_head}, panel % Tiles::kPanels,
                     false, half);
      }
    } else {
      store_result(p_.dq, {item.batch, visit.tile * Tiles::kQueries, step.head}, 0,
                   Tiles::kPanels == 2, 0);
    }
    commit_stores();
  }

  static LEVATTN_INLINE int key_panels_per_buffer(const Item& item) {
    return item.parts == 1 ? 2 : 1;
  }

  LEVATTN_INLINE void send_floats(int place, int rank, bool first) {
    wait_stores_read();
    shared_.share_ready[slot_].arrive();
    settle();
    if (!first) await_count(p_.work.counts + place, p_.deterministic ? rank : 1);
    await_filled();
    if (first) {
      store_bytes(p_.work.sums + place, &buffer(), sizeof(ShareBuffer));
    } else {
      add_floats(p_.work.sums + place, &buffer(), sizeof(ShareBuffer));
    }
    commit_stores();
    unsettled_ = place;
    unsettled_shares_ = first ? rank + 1 : 1;
  }

  LEVATTN_INLINE void offer_with_sum(int place, int rank) {
    Barrier& ready = shared_.share_ready[slot_];
    // Another block may be waiting for our previous share, so never block before settling it.
    if (rank > 0 && !has_count(p_.work.counts + place, rank)) {
      settle();
      await_count(p_.work.counts + place, rank);
    }
    wait_stores_read();
    if (rank > 0) {
      shared_.share_places[slot_] = place;
      ready.arrive_expecting(sizeof(ShareBuffer));
      load_bytes(&buffer(), p_.work.sums + place, sizeof(ShareBuffer), ready);
    } else {
      ready.arrive();
    }
    settle();
  }

  // The second warpgroup's panel lies beside the first one's, or below it.
  LEVATTN_INLINE void store_result(const CUtensorMap& map, Origin at, int panel, bool beside,
                                   int half) {
    store_panel(map, at, panel, shared_address(buffer().x[half][0]));
    if (!beside) at.position += kWarpgroupRows;
    store_panel(map, at, panel + beside, shared_address(buffer().x[half][4]));
  }

  // Counts the previous share in, once it has reached memory. This waits until the buffer has been
  // offered again, so that the computing warps are not held up by it.
  LEVATTN_INLINE void settle() {
    if (unsettled_ < 0) return;
    wait_stores_written();
    count_in(p_.work.counts + unsettled_, unsettled_shares_);
    unsettled_ = -1;
  }

  LEVATTN_INLINE void await_filled() {
    shared_.share_filled[slot_].wait(parity_);
    parity_ ^= 1;
    publish_shared_writes();  // here, where it delays no computing warp
  }
  LEVATTN_INLINE ShareBuffer& buffer() const { return shared_.shares[slot_]; }

  const Params& p_;
  Memory& shared_;
  const int slot_;
  uint32_t parity_ = 0;
  int unsettled_ = -1, unsettled_shares_;
};

}  // namespace levattn::cuda::hopper::fused
