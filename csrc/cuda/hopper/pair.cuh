// Heads above 256 take a pair of blocks, on neighbouring SMs. Each has half the columns of every
// array, and so half of each product of two rows. They swap those halves, and are otherwise the
// usual kernels.
#pragma once

#include <variant>

#include "cuda/hopper/ptx/barrier.cuh"

namespace levattn::cuda::hopper {

LEVATTN_INLINE int place_in_pair() { return blockIdx.x % 2; }

template <int kRows, int kColumns>
struct HalfTile : Tile<kRows, kColumns> {
  static LEVATTN_INLINE int first_column() { return place_in_pair() * kColumns; }

  // In a cluster, an address also has the block's number in its top bits.
  LEVATTN_INLINE uint32_t offset(int panel = 0, int row = 0) const {
    return this->address(panel, row) & 0xFFFFFF;
  }
};

template <bool kPaired, int kRows, int kColumns>
using BlockTile = std::conditional_t<kPaired, HalfTile<kRows, kColumns>, Tile<kRows, kColumns>>;

LEVATTN_INLINE uint32_t in_partner(uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(place_in_pair() ^ 1));
  return address;
}

// The first block claims the items, and posts their numbers to the second. It cannot finish an item
// alone, so it is never a whole lap ahead.
class Mailbox {
 public:
  static constexpr int kSlots = 4;

  LEVATTN_INLINE void init() { LEVATTN_UNROLLED(i, kSlots) posted_[i].init(1); }

  // One thread of each block runs this, and both get what `claim()` gives in the first.
  template <class Claim>
  LEVATTN_INLINE int share(Cursor<kSlots> at, Claim claim) {
    Barrier& posted = posted_[at.slot()];
    if (place_in_pair() == 1) {
      posted.arrive_expecting(sizeof(int));
      posted.wait(at.lap());
      return numbers_[at.slot()];
    }
    const int number = claim();
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     in_partner(shared_address(&numbers_[at.slot()]))),
                 "r"(number), "r"(in_partner(posted.address()))
                 : "memory");
    return number;
  }

 private:
  Barrier posted_[kSlots];
  int numbers_[kSlots];
};

// For a block that has no partner.
struct NoMailbox {
  LEVATTN_INLINE void init() {}
  template <class Claim>
  LEVATTN_INLINE int share(Cursor<Mailbox::kSlots>, Claim claim) {
    return claim();
  }
};

template <bool kPaired>
using MailboxIf = std::conditional_t<kPaired, Mailbox, NoMailbox>;

// Adds up a fragment of one warp and that of the same warp in the other block. Both get equal bits.
// `index` counts the sums that came before.
template <int kWidth>
class PairSum {
  using Values = Fragment<kWidth>;
  static constexpr int kChunks = Values::kSize / 4;

 public:
  LEVATTN_INLINE void init() { filled_.init(1), taken_.init(1); }

  LEVATTN_INLINE void send(const Values& own, uint32_t index) {
    await_taken(index);
    if (elect_one()) filled_.arrive_expecting(sizeof(chunks_));
    const uint32_t first = in_partner(shared_address(&chunks_[0][lane_index()]));
    LEVATTN_UNROLLED(i, kChunks) {
      const float* x = own.x + 4 * i;
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
          "[%5];" ::"r"(first + uint32_t(i * sizeof(chunks_[0]))),
          "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(in_partner(filled_.address()))
          : "memory");
    }
  }

  LEVATTN_INLINE void add_to(Values& own, uint32_t index) {
    filled_.wait(index % 2);
    LEVATTN_UNROLLED(i, kChunks) {
      const float4 other = chunks_[i][lane_index()];
      float* x = own.x + 4 * i;
      x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
    }
  }

  // Lets the partner send again. Call it once a product has taken what was made of the sum: an
  // arrival in another block does not wait for this one's loads.
  LEVATTN_INLINE void release() {
    __syncwarp();
    if (elect_one()) {
      asm volatile(
          "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_partner(taken_.address()))
          : "memory");
    }
  }

  // A block must not end before this returns, as its partner would write to memory that is gone.
  LEVATTN_INLINE void await_taken(uint32_t index) { taken_.wait(index % 2 ^ 1); }

 private:
  float4 chunks_[kChunks][32];
  Barrier filled_, taken_;
};

template <bool kPaired, int kWidth>
using PairSumIf = std::conditional_t<kPaired, PairSum<kWidth>, std::monostate>;

}  // namespace levattn::cuda::hopper
