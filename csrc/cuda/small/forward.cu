// The forward pass for a few queries on any number of keys, as in decoding, and for few keys.
//
// Each warp has a pipeline of its own. Its 16 rows run over the heads of a group first, so that it
// reads each key once for all of them. A block is a team of warps that have the same rows and other
// keys, and so is a cluster of blocks. It also takes float32, in TF32.
#include "cuda/ampere/block.cuh"
#include "cuda/ampere/chunk.cuh"
#include "cuda/attention/dropout.cuh"
#include "cuda/attention/key_parts.h"
#include "cuda/attention/outputs.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/launch.h"
#include "cuda/primitives/cluster.cuh"
#include "cuda/small/key_cut.h"
#include "cuda/small/merge.cuh"
#include "cuda/small/spans.cuh"

namespace levattn::cuda::small {
namespace forward_pass {

constexpr int kStages = 2;

// Larger rows need more registers than a team of 12 has.
template <class Products>
constexpr int kLargestTeam = Products::Keys::kHalfBytes <= 256 ? 12 : 6;

template <class Element>
struct AnyOptions : Unplanned<Element> {
  static constexpr bool kHidesByBias = true;
};

struct Params {
  Call call;
  Array q, k, v;
  Outputs outputs;
  LogitScale scale;
  int strips;     // of 16 rows, for each key head
  int part_bits;  // see key_parts.h
  int cluster;    // in their place: blocks whose teams work as one
  int team;       // warps in a block
};

template <class Products>
class Warp {
  using Keys = typename Products::Keys;
  using T = typename Products::Query;
  using Weight = typename Products::Weight;
  using Left = Handover<Keys::kSize>;
  static constexpr int kKeys = Keys::kKeys, kHalfPieces = Keys::kHalfBytes / 16;

 public:
  // Neighbouring blocks read neighbouring key heads, which lie side by side.
  LEVATTN_INLINE explicit Warp(const Params& params)
      : p_(params),
        warp_(warp_index()),
        stages_(&ampere::shared_memory<Keys>() + warp_ * kStages),
        kv_head_(blockIdx.x / p_.cluster % p_.k.heads) {
    const int strip = blockIdx.x / p_.cluster / p_.k.heads;
    result_row_ = strip / p_.strips;
    first_row_ = strip % p_.strips * kWarpRows;
    place_.batch = result_row_ >> p_.part_bits;
    LEVATTN_UNROLLED(r, 2) {
      const Origin at = origin(fragment_row(r));
      place_.head[r] = at.head, place_.row[r] = at.position;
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
    const int last = walk.first + (walk.count - 1 - warp_ * p_.cluster - rank()) * kKeys;
    const int stride = p_.team * p_.cluster * kKeys;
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
    if (p_.team == 1 && p_.cluster == 1) return store_alone();
    merge_and_store();
  }

 private:
  // It lies in the warp's stages.
  LEVATTN_INLINE Left& handover(int warp) const {
    static_assert(sizeof(Left) <= kStages * sizeof(Keys));
    return *reinterpret_cast<Left*>(stages_ + (warp - warp_) * kStages);
  }

  // A thread takes a piece of a row at a time.
  LEVATTN_INLINE void merge_and_store() {
    constexpr int kPieces = Keys::kSize / PartialSum::kColumns;
    const int rows = min(p_.q.length * group() - first_row_, kWarpRows);
    __syncwarp();  // all lanes have read what this overwrites
    handover(warp_).write(softmax_, out_, rows);
    __syncthreads();
#pragma unroll 1
    for (int job = threadIdx.x; job < rows * kPieces; job += blockDim.x) {
      const int row = job / kPieces, piece = job % kPieces;
      PartialSum sum;
#pragma unroll 6
      for (int warp = 0; warp < p_.team; ++warp) {
        sum.add(handover(warp).read(Left::kOfWarp, row, piece));
      }
      p_.cluster > 1 ? handover(0).write_for_block(sum, row, piece) : store(sum, row, piece);
    }
    if (p_.cluster == 1) return;
    __syncwarp();
    meet_cluster();
#pragma unroll 1
    for (int job = threadIdx.x * p_.cluster + rank(); job < rows * kPieces;
         job += blockDim.x * p_.cluster) {
      const int row = job / kPieces, piece = job % kPieces;
      PartialSum sum;
#pragma unroll 4
      for (int block = 0; block < p_.cluster; ++block) {
        sum.add(in_block(block, handover(0)).read(Left::kOfBlock, row, piece));
      }
      store(sum, row, piece);
    }
    __syncwarp();
    leave_cluster();
  }

  LEVATTN_INLINE int group() const { return p_.q.heads / p_.k.heads; }
  // Of the results, for a row of the strip.
  LEVATTN_INLINE Origin origin(int row) const {
    row += first_row_;
    return {result_row_, row / group(), kv_head_ * group() + row % group()};
  }
  LEVATTN_INLINE int rank() const { return blockIdx.x % p_.cluster; }

  LEVATTN_INLINE void start_rows() {
    LEVATTN_UNROLLED(r, 2) {
      const T* row = p_.q.row<T>({place_.batch, place_.row[r], place_.head[r]});
      products_.load_query(r, place_.row[r] < p_.q.length ? row : nullptr, p_.q.size);
    }
    softmax_.clear();
    out_.clear();
  }

  // A copy's addresses are small steps from the lane's first. Worked out afresh, they would be
  // nearly half of a chunk's instructions.
  LEVATTN_INLINE void start_loading(Keys& target, int first_key) const {
    constexpr int kEach = 16 / sizeof(T), kKeysAtOnce = std::max(32 / kHalfPieces, 1);
    const int own_key = lane_index() / kHalfPieces, own_piece = lane_index() % kHalfPieces;
    const uint32_t to = target.address(own_key, own_piece);
    LEVATTN_UNROLLED(half, 2) LEVATTN_UNROLLED(pass, ceil_div(kHalfPieces, 32)) {
      const Array& array = half ? p_.v : p_.k;
      const int column = (32 * pass + own_piece) * kEach;
      const int keys_left = column < array.size ? hull_.end - first_key - own_key : 0;
      const T* from = array.row<T>({place_.batch, first_key + own_key, kv_head_}) + column;
#pragma unroll
      for (int key = 0; key < kKeys; key += kKeysAtOnce, from += kKeysAtOnce * array.row_stride()) {
        ampere::copy_chunk(Keys::further(to, key, half * kHalfPieces + 32 * pass), from,
                           key < keys_left);
      }
    }
    bring_to_l1(p_.call.mask, 1, first_key);
    bring_to_l1(p_.call.bias, p_.call.float_bias ? 4 : 2, first_key);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // A chunk's part of a mask or a bias would otherwise be a second wait for memory. A prefetch
  // gains nothing, so a quad copies a byte of each sector of its rows to nowhere.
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
    PackedFragment<Weight, kKeys> weights;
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

  LEVATTN_INLINE void store_alone() {
    const auto at = [&](int r) { return Origin{result_row_, place_.row[r], place_.head[r]}; };
    p_.outputs.store<T>(p_.call, p_.scale, {at(0), at(1)}, softmax_, out_);
  }

  LEVATTN_INLINE void store(const PartialSum& sum, int row, int piece) const {
    const int column = piece * PartialSum::kColumns;
    if (column >= p_.v.size) return;
    sum.finish<T>(p_.call.shape, p_.outputs.arrays, p_.scale, origin(row), column,
                  p_.call.dropout_gain);
  }

  const Params& p_;
  const int warp_;
  Keys* const stages_;
  const int kv_head_;
  int result_row_;  // of the batch, and so it tells the part too
  int first_row_;   // of the strip
  QueryPlace place_;
  RowMask mask_;
  Hull hull_;
  Products products_;
  RunningSoftmax<Weight> softmax_;
  Fragment<Keys::kSize> out_;
};

template <class Products>
__global__ void __launch_bounds__(32 * kLargestTeam<Products>)
    kernel(const __grid_constant__ Params params) {
  Warp<Products>(params).run();
}

template <class Products>
void launch(const Call& call, const ForwardArrays& whole, void* workspace, Stream stream) {
  using Keys = typename Products::Keys;
  static_assert(kStages * sizeof(Keys) <= ampere::kMaxSharedBytes);
  const Shape& s = call.shape;
  constexpr int kStaticBytes = 1024;  // `nowhere`, and the alignment of what follows it
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticBytes;
  const int most_warps = std::min<int>(kLargestTeam<Products>, room / (kStages * sizeof(Keys)));
  const auto grid_of = [&](const KeyCut& cut) {
    const bool streams = s.kv_len > Keys::kKeys;
    return Grid{cut.blocks, 32 * cut.team, (streams ? kStages : 1) * int{sizeof(Keys)} * cut.team,
                cut.cluster};
  };
  // A bias gives each warp more to do between its loads.
  const KeyCut::Traits traits{Keys::kRowBytes, most_warps, call.bias.data ? most_warps : 8};
  const KeyCut cut = KeyCut::fastest(
      s, traits, [&](const KeyCut& each) { return clusters_fit(kernel<Products>, grid_of(each)); });
  Carver carver(workspace);
  const KeyParts parts(carver, s, cut.part_bits);
  const Params params{.call = call,
                      .q = like_q(s, call.q),
                      .k = like_k(s, call.k),
                      .v = like_v(s, call.v),
                      .outputs = {parts.written(s), parts.written(whole)},
                      .scale = LogitScale::of(call),
                      .strips = strips_of(s),
                      .part_bits = parts.bits,
                      .cluster = cut.cluster,
                      .team = cut.team};
  stream.launch(kernel<Products>, grid_of(cut), params);
  parts.merge(call, whole, stream);
}

}  // namespace forward_pass

size_t forward_bytes(const Demand& demand) {
  Carver carver(nullptr);
  KeyParts(carver, demand.shape, KeyCut::most_bits(demand.shape));
  return carver.bytes();
}

void forward(const Call& call, const ForwardArrays& whole, void* workspace, Stream stream) {
  clear_shifted_rows(call, whole, stream);
  const int size = std::max(call.shape.head_size, call.shape.value_size);
  ampere::with_products(call.dtype, size, [&]<class Products>(std::type_identity<Products>) {
    forward_pass::launch<Products>(call, whole, workspace, stream);
  });
}

}  // namespace levattn::cuda::small
