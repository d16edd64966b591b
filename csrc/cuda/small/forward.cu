// The forward pass for a few queries on any number of keys, as in decoding, and for short rows.
//
// Each warp has a pipeline of its own. Its 16 rows run over the heads of a group first, so that it
// reads each key once for all of them. A block is a team of warps that have the same rows and other
// keys. It also takes float32, in TF32.
#include <bit>

#include "cuda/ampere/block.cuh"
#include "cuda/ampere/chunk.cuh"
#include "cuda/attention/dropout.cuh"
#include "cuda/attention/key_parts.h"
#include "cuda/attention/softmax.cuh"
#include "cuda/launch.h"
#include "cuda/small/spans.cuh"

namespace levattn::cuda::small {
namespace forward_pass {

constexpr int kStages = 2, kLargestTeam = 6;

template <class Element>
struct AnyOptions : Unplanned<Element> {
  static constexpr bool kHidesByBias = true;
};

struct Params {
  Call call;
  Array q, k, v, out, out_rest;
  ForwardArrays arrays;
  LogitScale scale;
  int strips;     // of 16 rows, for each key head
  int part_bits;  // see key_parts.h
  int team;       // warps in a block
};

template <class Products>
class Warp {
  using Keys = typename Products::Keys;
  using T = typename Products::Query;
  static constexpr int kKeys = Keys::kKeys, kHalfPieces = Keys::kHalfBytes / 16;

 public:
  // Neighbouring blocks read neighbouring key heads, which lie side by side.
  LEVATTN_INLINE explicit Warp(const Params& params)
      : p_(params),
        warp_(warp_index()),
        stages_(&ampere::shared_memory<Keys>() + warp_ * kStages),
        kv_head_(blockIdx.x % p_.k.heads) {
    const int strip = blockIdx.x / p_.k.heads, group = p_.q.heads / p_.k.heads;
    result_row_ = strip / p_.strips;
    place_.batch = result_row_ >> p_.part_bits;
    LEVATTN_UNROLLED(r, 2) {
      const int row = strip % p_.strips * kWarpRows + fragment_row(r);
      place_.head[r] = kv_head_ * group + row % group;
      place_.row[r] = row / group;
      mask_.span[r] = span_of(p_.call, place_.batch, place_.row[r]);
      hull_.add(mask_.span[r]);
    }
    mask_.care = 0;
    hull_.merge_lanes();
  }

  // From the last keys to the first, for the reason that `ForwardArrays::out_rest` gives.
  LEVATTN_INLINE void run() {
    const int part = result_row_ & ((1 << p_.part_bits) - 1);
    const Walk walk = Walk::over(hull_, kKeys).part(part, p_.part_bits, kKeys);
    // The team's warps take the chunks in turn.
    const int last = walk.first + (walk.count - 1 - warp_) * kKeys, stride = p_.team * kKeys;
    if (last >= walk.first) start_loading(stages_[0], last);
    start_rows();
    for (int step = 0, first_key = last; first_key >= walk.first; ++step, first_key -= stride) {
      __syncwarp();  // all lanes have read what this overwrites
      if (first_key - stride >= walk.first) {
        start_loading(stages_[(step + 1) % kStages], first_key - stride);
        asm volatile("cp.async.wait_group 1;" ::: "memory");
      } else {
        asm volatile("cp.async.wait_group 0;" ::: "memory");
      }
      __syncwarp();
      absorb(stages_[step % kStages], first_key);
    }
    if (p_.team > 1) join_team();
    if (warp_ == 0) store();
  }

 private:
  // What a warp leaves in its stages for the first of its team.
  struct Handover {
    float4 out[Fragment<Keys::kSize>::kSize / 4][32];
    RunningSoftmax<typename Products::Weight> softmax[32];
  };
  static_assert(sizeof(Handover) <= kStages * sizeof(Keys));

  LEVATTN_INLINE void join_team() {
    const auto of = [&](int further) -> Handover& {
      return *reinterpret_cast<Handover*>(stages_ + further * kStages);
    };
    __syncwarp();  // all lanes have read what this overwrites
    if (warp_ > 0) {
      LEVATTN_UNROLLED(i, out_.kSize / 4) {
        const float* x = out_.x + 4 * i;
        of(0).out[i][lane_index()] = {x[0], x[1], x[2], x[3]};
      }
      of(0).softmax[lane_index()] = softmax_;
    }
    __syncthreads();
    for (int other = 1; warp_ == 0 && other < p_.team; ++other) {
      float own[2], its[2];
      softmax_.join(of(other).softmax[lane_index()], own, its);
      out_.scale_rows(own);
      LEVATTN_UNROLLED(i, out_.kSize / 4) {
        const float4 y = of(other).out[i][lane_index()];
        float* x = out_.x + 4 * i;
        x[0] += y.x * its[0], x[1] += y.y * its[0], x[2] += y.z * its[1], x[3] += y.w * its[1];
      }
    }
  }

  LEVATTN_INLINE void start_rows() {
    LEVATTN_UNROLLED(r, 2) {
      const T* row = p_.q.row<T>({place_.batch, place_.row[r], place_.head[r]});
      products_.load_query(r, place_.row[r] < p_.q.length ? row : nullptr, p_.q.size);
    }
    softmax_.clear();
    out_.clear();
  }

  LEVATTN_INLINE void start_loading(Keys& target, int first_key) const {
    constexpr int kEach = 16 / sizeof(T);
    LEVATTN_UNROLLED(half, 2) {
      const Array& array = half ? p_.v : p_.k;
      const T* first = array.row<T>({place_.batch, first_key, kv_head_});
      const int stride = array.heads * array.size;
      LEVATTN_UNROLLED(i, kKeys * kHalfPieces / 32) {
        const int key = 32 * i / kHalfPieces + lane_index() / kHalfPieces;
        const int piece = 32 * i % kHalfPieces + lane_index() % kHalfPieces;
        ampere::copy_chunk(target.address(key, half * kHalfPieces + piece),
                           first + (key * stride + piece * kEach),
                           first_key + key < hull_.end && piece * kEach < array.size);
      }
    }
    bring_to_l1(p_.call.mask, 1, first_key);
    bring_to_l1(p_.call.bias, p_.call.float_bias ? 4 : 2, first_key);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // A chunk's part of a mask or a bias would otherwise be a second wait for memory. A prefetch
  // reaches only L2, so a quad copies a byte of each sector of its rows to nowhere.
  template <class Element>
  LEVATTN_INLINE void bring_to_l1(const Dense<Element>& array, int bytes, int first_key) const {
    __shared__ uint32_t nowhere[32];
    if (!array.data) return;
    const int key = min(first_key + lane_index() % 4 * (kKeys - 1) / 3, p_.k.length - 1);
    LEVATTN_UNROLLED(r, 2) {
      if (place_.row[r] >= p_.q.length) continue;
      const int64_t at =
          array.offset(place_.batch, place_.head[r], place_.row[r]) + key * array.key_stride;
      const uint64_t word = (reinterpret_cast<uint64_t>(array.data) + at * bytes) / 4 * 4;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, 1;" ::"r"(
                       shared_address(nowhere + lane_index())),
                   "l"(word)
                   : "memory");
    }
  }

  LEVATTN_INLINE void absorb(Keys& keys, int first_key) {
    const Call& call = p_.call;
    Fragment<kKeys> scores;
    products_.dots(scores, keys);
    logits<AnyOptions<T>>(call, p_.scale, mask_, {first_key}, [&] {
      return place_;
    }).compute(scores);
    if ((call.mask.data || call.bias.data) && !clear_unseen_values(keys, scores)) return;
    PackedFragment<typename Products::Weight, kKeys> weights;
    float correction[2];
    if (softmax_.extend(scores, p_.scale, weights, correction)) out_.scale_rows(correction);
    if (call.dropout_seeds) {
      LEVATTN_UNROLLED(r, 2) {
        Dropout(call, place_.batch, place_.head[r]).apply(weights, r, place_.row[r], first_key);
      }
    }
    Products::add_weighted(out_, weights, keys);
  }

  // The unused slots of a cache may hold NaN, which a weight of zero would not hide. Zeroing them
  // beforehand would copy the cache. It returns whether any key is seen.
  static LEVATTN_INLINE bool clear_unseen_values(Keys& keys, Fragment<kKeys>& scores) {
    uint32_t seen = 0;
    LEVATTN_UNROLLED(c, scores.kColumns) {
      if (scores(0, c) != -INFINITY || scores(1, c) != -INFINITY) seen |= 1u << fragment_column(c);
    }
    seen = __reduce_or_sync(kAllLanes, seen);
    if (!seen) return false;
    if (lane_index() < kKeys && !(seen >> lane_index() & 1)) {
      for (int piece = kHalfPieces; piece < 2 * kHalfPieces; ++piece) {
        *reinterpret_cast<uint4*>(keys.bytes + Keys::offset(lane_index(), piece)) = {};
      }
    }
    __syncwarp();
    return true;
  }

  LEVATTN_INLINE void store() {
    float gain[2];
    Origin at[2];
    LEVATTN_UNROLLED(r, 2) {
      at[r] = {result_row_, place_.row[r], place_.head[r]};
      const int64_t head = int64_t{result_row_} * p_.q.heads + at[r].head;
      const float sink = p_.arrays.sinks ? p_.arrays.sinks[head] * kLog2E : -INFINITY;
      const SoftmaxRow row = softmax_.finish(r, sink, p_.scale);
      if (lane_index() % 4 == 0 && at[r].position < p_.q.length) {
        row.store(p_.arrays, p_.scale, result_row_, head * p_.q.length + at[r].position);
      }
      gain[r] = row.gain * p_.call.dropout_gain;
    }
    out_.scale_rows(gain);
    if constexpr (sizeof(T) == 4) {
      store_two_float_rows(p_.out, at, out_, 1.f);
    } else {
      store_two_rows<T>(p_.out, at, out_, 1.f);
      if (!p_.out_rest.data) return;
      keep_remainder<T>(out_);
      store_two_rows<__nv_bfloat16>(p_.out_rest, at, out_, 1.f);
    }
  }

  const Params& p_;
  const int warp_;
  Keys* const stages_;
  const int kv_head_;
  int result_row_;  // of the batch, and so it tells the part too
  QueryPlace place_;
  RowMask mask_;
  Hull hull_;
  Products products_;
  RunningSoftmax<typename Products::Weight> softmax_;
  Fragment<Keys::kSize> out_;
};

template <class Products>
__global__ void __launch_bounds__(32 * kLargestTeam) kernel(const __grid_constant__ Params params) {
  Warp<Products>(params).run();
}

int strips_of(const Shape& s) {
  return checked_count(ceil_div(int64_t{s.q_len} * (s.heads / s.kv_heads), kWarpRows));
}

int64_t whole_blocks(const Shape& s) { return int64_t{s.batch} * s.kv_heads * strips_of(s); }

// How many may share a row's keys. A warp's time goes on its own latencies, so the SMs get as many
// as their shared memory holds.
int warps_for_keys(const Shape& s) {
  constexpr int kMostWarps = 12 * kLargeGpu, kLeastKeys = 64;
  const int room = kMostWarps / whole_blocks(s);
  return std::max(std::min(room, s.kv_len / kLeastKeys), 1);
}

int part_bits(unsigned most_parts) {
  return std::min<int>(std::bit_width(most_parts) - 1, KeyParts::kMostBits);
}

template <class Products>
void launch(const Call& call, const ForwardArrays& whole, void* workspace, Stream stream) {
  using Keys = typename Products::Keys;
  static_assert(kStages * sizeof(Keys) <= ampere::kMaxSharedBytes);
  const Shape& s = call.shape;
  const int bytes = std::min(kStages, ceil_div(s.kv_len, Keys::kKeys)) * sizeof(Keys);
  const int warps = warps_for_keys(s);
  const int team = std::min({warps, kLargestTeam, ampere::kMaxSharedBytes / bytes});
  Carver carver(workspace);
  const KeyParts parts(carver, s, part_bits(warps / team));
  const ForwardArrays& arrays = parts.written(whole);
  const Params params{.call = call,
                      .q = like_q(s, call.q),
                      .k = like_k(s, call.k),
                      .v = like_v(s, call.v),
                      .out = like_out(parts.written(s), arrays.out),
                      .out_rest = like_out(parts.written(s), arrays.out_rest),
                      .arrays = arrays,
                      .scale = LogitScale::of(call),
                      .strips = strips_of(s),
                      .part_bits = parts.bits,
                      .team = team};
  const int blocks = checked_count(whole_blocks(s) << parts.bits);
  stream.launch(kernel<Products>, {blocks, 32 * team, bytes * team}, params);
  parts.merge(call, whole, stream);
}

}  // namespace forward_pass

size_t forward_bytes(const Demand& demand) {
  using namespace forward_pass;
  Carver carver(nullptr);
  const int bits = part_bits(warps_for_keys(demand.shape));  // as if without teams
  KeyParts(carver, demand.shape, bits);
  return carver.bytes();
}

void forward(const Call& call, const ForwardArrays& whole, void* workspace, Stream stream) {
  const int size = std::max(call.shape.head_size, call.shape.value_size);
  ampere::with_products(call.dtype, size, [&]<class Products>(std::type_identity<Products>) {
    forward_pass::launch<Products>(call, whole, workspace, stream);
  });
}

}  // namespace levattn::cuda::small
