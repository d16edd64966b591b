// The decoding kernel, which is bound by memory. It reads each key once for all the heads of its
// group. A block is one warp with a pipeline of its own, which does not drain between sequences.
// slices.cuh says what it works on.
#include "cuda/ampere/block.cuh"
#include "cuda/ampere/chunk.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/launch.h"
#include "cuda/paged/merge.cuh"

namespace levattn::cuda::paged {
namespace {

// More loads on their way than this only lengthen the queues in front of memory.
constexpr int kStages = 2, kWarpsPerSm = 8;
constexpr int kMostWarps = 160 * kWarpsPerSm;  // on the largest GPU; it sizes the workspace
constexpr int kLeastUnits = 4;  // in a slice: fewer would cost more to merge than they save
constexpr int kMergingThreads = 384;

template <class Products>
class Warp {
  using Keys = typename Products::Keys;
  using Query = typename Products::Query;
  static constexpr int kKeys = Keys::kKeys, kSize = Keys::kSize;

 public:
  LEVATTN_INLINE explicit Warp(const Params& params)
      : p_(params),
        stages_(&ampere::shared_memory<Keys>()),
        slice_(blockIdx.x / params.call.kv_heads),
        kv_head_(blockIdx.x % params.call.kv_heads) {}

  LEVATTN_INLINE void run() {
    const int64_t total = count_units(p_.call, Unit<kKeys>::counter(p_));
    const int64_t each = max(ceil_div(total, p_.slices), int64_t{kLeastUnits});
    const int count = min(each, max(total - slice_ * each, int64_t{0}));
    Split split{};
    if (count > 0) split = work(Unit<kKeys>::at(p_, slice_ * each), count, each);
    if (kv_head_ == 0) p_.splits[slice_] = split;
    if (blockIdx.x == gridDim.x - 1) summarise();  // the last slice is the shortest
  }

 private:
  LEVATTN_INLINE void summarise() const {
    const auto left_out = [&](Sequence of) { return of.tokens * p_.call.group() > p_.most_rows; };
    *p_.summary = {p_.call.used_tokens(), count_units(p_.call, left_out) > 0};
  }

  LEVATTN_INLINE Split work(Unit<kKeys> unit, int count, int64_t each) {
    Unit<kKeys> ahead = unit;
    bool opened_here = false;
    for (int step = 1 - kStages; step < count; ++step) {
      if (const int next = step + kStages - 1; next < count) {
        if (next > 0) ahead.advance(p_);
        __syncwarp();  // all lanes have read what this overwrites
        start_loading(stages_[next % kStages], ahead);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (step < 0) continue;
      if (step > 0) unit.advance(p_);
      if (step == 0 || unit.chunk == 0) {
        opened_here = unit.chunk == 0;
        open(unit);
      }
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      __syncwarp();
      if (!unit.sees_nothing()) absorb(stages_[step % kStages], unit.first_key());
      const bool closes = unit.chunk == unit.chunks - 1;
      if (closes || step == count - 1) store(unit, opened_here, closes);
    }
    const int64_t left = opened_here ? unit.chunks - 1 - unit.chunk : 0;
    return {unit.sequence.first_token, unit.first_row(),
            min(unit.rows - unit.first_row(), kWarpRows),
            static_cast<int>((left + each - 1) / each)};
  }

  // Keys that the tile does not see become zeros, and their table entries are not read.
  LEVATTN_INLINE void start_loading(Keys& target, const Unit<kKeys>& unit) const {
    if (unit.sees_nothing()) return;
    const PagedCall& call = p_.call;
    const int own_key = unit.first_key() + lane_index() % kKeys;
    const int own_slot = own_key >= unit.keys.begin ? call.slot_of(unit.index, own_key) : -1;
    const int half_bytes = call.size * sizeof(typename Keys::Stored);
    const uint32_t slot_bytes = 2 * call.kv_heads * half_bytes;
    const char* head = static_cast<const char*>(call.cache) + 2 * kv_head_ * half_bytes;
    constexpr int kHalfPieces = Keys::kHalfBytes / 16, kPieces = 2 * kHalfPieces;
    const uint32_t to = target.address(lane_index() / kPieces, lane_index() % kPieces);
    LEVATTN_UNROLLED(i, kKeys * kPieces / 32) {
      const int key = 32 * i / kPieces + lane_index() / kPieces;
      const int piece = 32 * i % kPieces + lane_index() % kPieces;
      const int slot = __shfl_sync(kAllLanes, own_slot, key), within = piece % kHalfPieces * 16;
      const bool real = slot >= 0 && within < half_bytes;
      const char* source = head + (piece / kHalfPieces * half_bytes + within);
      ampere::copy_chunk(Keys::further(to, 32 * i / kPieces, 32 * i % kPieces),
                         source + uint64_t{uint32_t(slot)} * slot_bytes, real);
    }
  }

  LEVATTN_INLINE void open(const Unit<kKeys>& unit) {
    LEVATTN_UNROLLED(r, 2) {
      const int row = unit.first_row() + fragment_row(r);
      const bool real = row < unit.rows;
      const Query* q = static_cast<const Query*>(p_.call.q) + offset_of(unit, row);
      products_.load_query(r, real ? q : nullptr, p_.call.size);
      spans_[r] = real ? unit.sequence.keys_of(row / p_.call.group(), p_.call.window) : Span{};
    }
    softmax_.clear();
    out_.clear();
  }

  LEVATTN_INLINE void absorb(const Keys& keys, int first_key) {
    Fragment<kKeys> scores;
    products_.dots(scores, keys);
    if (p_.scale.capped) p_.scale.cap(scores);
    LEVATTN_UNROLLED(r, 2) LEVATTN_UNROLLED(c, scores.kColumns) {
      const int key = first_key + fragment_column(c);
      if (key < spans_[r].begin || key >= spans_[r].end) scores(r, c) = -INFINITY;
    }
    PackedFragment<typename Products::Weight, kKeys> weights;
    float correction[2];
    if (softmax_.extend(scores, p_.scale, weights, correction)) out_.scale_rows(correction);
    Products::add_weighted(out_, weights, keys);
  }

  LEVATTN_INLINE void store(const Unit<kKeys>& unit, bool opened_here, bool closes) {
    const PagedCall& call = p_.call;
    const bool whole = opened_here && closes;
    LEVATTN_UNROLLED(r, 2) {
      const int row = unit.first_row() + fragment_row(r);
      const float sink = whole && call.sinks ? call.sinks[head_of(row)] * kLog2E : -INFINITY;
      const auto result = softmax_.finish(r, sink, p_.scale);
      if (row >= unit.rows) continue;
      if (whole) {
        store_row(static_cast<Query*>(call.out) + offset_of(unit, row), r, result.gain);
      } else {
        const int place = p_.partial_row(slice_, kv_head_, opened_here, fragment_row(r));
        p_.lse[place] = result.log_sum == INFINITY ? -INFINITY : result.lse(p_.scale);
        store_row(p_.partials + place * call.size, r, result.gain);
      }
    }
  }

  template <class T>
  LEVATTN_INLINE void store_row(T* to, int r, float gain) {
    LEVATTN_UNROLLED(i, kSize / 8) {
      if (8 * i >= p_.call.size) break;
      store_pair(to + fragment_column(2 * i), out_(r, 2 * i) * gain, out_(r, 2 * i + 1) * gain);
    }
  }

  LEVATTN_INLINE int head_of(int row) const {
    return kv_head_ * p_.call.group() + row % p_.call.group();
  }
  LEVATTN_INLINE int64_t offset_of(const Unit<kKeys>& unit, int row) const {
    const int64_t token = unit.sequence.first_token + row / p_.call.group();
    return (token * p_.call.heads + head_of(row)) * p_.call.size;
  }

  const Params& p_;
  Keys* const stages_;
  const int slice_, kv_head_;
  Products products_;
  Span spans_[2];
  RunningSoftmax<typename Products::Weight> softmax_;
  Fragment<kSize> out_;
};

template <class Products>
__global__ void __launch_bounds__(32) kernel(const __grid_constant__ Params params) {
  Warp<Products>(params).run();
}

template <class T>
__global__ void __launch_bounds__(kMergingThreads)
    merging_kernel(const __grid_constant__ Params p) {
  merge<T>(p);
}

size_t carve(Params& params, const Shape& shape, void* workspace) {
  Carver carver(workspace);
  const int64_t rows = int64_t{std::max(kMostWarps, shape.kv_heads)} * 2 * kWarpRows;
  params.summary = carver.take<Summary>(1);
  params.splits = carver.take<Split>(kMostWarps);
  params.lse = carver.take<float>(rows);
  params.partials = carver.take<float>(rows * shape.head_size);
  return carver.bytes();
}

template <class Products>
void launch(Params& params, Stream stream) {
  constexpr int kBytes = kStages * sizeof(typename Products::Keys);
  static_assert(kBytes <= ampere::kMaxSharedBytes);
  int resident;
  reserve_shared_memory(reinterpret_cast<const void*>(kernel<Products>), kBytes);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel<Products>, 32, kBytes),
        "counting resident blocks");
  const PagedCall& call = params.call;
  const int warps = std::min(std::min(resident, kWarpsPerSm) * multiprocessor_count(), kMostWarps);
  params.slices = std::max(warps / call.kv_heads, 1);
  stream.launch(kernel<Products>, {params.slices * call.kv_heads, 32, kBytes}, params);
}

}  // namespace

size_t workspace_bytes(const Demand& demand) {
  Params unused;
  return carve(unused, demand.shape, nullptr);
}

Params start_decoding(const PagedCall& call, int most_rows, void* workspace, Stream stream) {
  const Call row = call.as_one_row();
  Params params{.call = call, .scale = LogitScale::of(row), .most_rows = most_rows};
  carve(params, row.shape, workspace);
  const auto start = [&]<class Products>(std::type_identity<Products>) {
    launch<Products>(params, stream);
  };
  if (call.dtype == call.cache_dtype) {
    ampere::with_products(call.dtype, call.size, start);
  } else if (call.cache_dtype == Dtype::kFloat16) {
    ampere::with_sized_products<ampere::WideProducts, __half>(call.size, start);
  } else {
    ampere::with_sized_products<ampere::WideProducts, __nv_bfloat16>(call.size, start);
  }
  return params;
}

void start_merging(const Params& params, Stream stream) {
  const Dtype dtype = params.call.dtype;
  const auto merge = dtype == Dtype::kFloat32   ? merging_kernel<float>
                     : dtype == Dtype::kFloat16 ? merging_kernel<__half>
                                                : merging_kernel<__nv_bfloat16>;
  stream.launch(merge, {multiprocessor_count(), kMergingThreads}, params);
}

}  // namespace levattn::cuda::paged
