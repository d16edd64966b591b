#include "cuda/attention/key_parts.h"
#include "cuda/hopper/forward/compute.cuh"
#include "cuda/hopper/forward/load.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"
#include "cuda/launch.h"

namespace levattn::cuda::hopper {
namespace forward_pass {

template <class Tiles, class Variant>
__global__ void __launch_bounds__(block_threads(Tiles::kWarpgroups), 1)
    kernel(const __grid_constant__ Params params) {
  if (threadIdx.x == 32) {
    prefetch_maps(params.q, params.k, params.v, params.out);
    if (params.arrays.out_rest) prefetch_maps(params.out_rest);
  }
  auto& shared = initialised_shared_memory<Shared<Tiles>, Tiles::kPaired>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<Tiles::kWarpgroups>();
    if (warp == 0) {
      schedule_and_load_queries(params, shared, [&](int index, Span* spans) {
        return index < params.order.count() << params.part_bits
                   ? describe_item<Tiles, Variant>(params, index, spans)
                   : Item{};
      });
    } else if (warp == 1 && elect_one()) {
      load_keys_and_values<Tiles, Variant>(params, shared);
    }
  } else {
    become_computer<Tiles::kWarpgroups>();
    await_previous_kernel();  // which clears `shifted_rows`
    Compute<Tiles, Variant>(params, shared, warp - kMoverWarps).run();
  }
}

// Unlike a memset, it lets the main kernel start beside it.
static __global__ void clear_flags(int* queue, int* shifted_rows, int rows) {
  let_next_kernel_start();
  *queue = 0;
  for (int row = threadIdx.x; row < rows; row += blockDim.x) shifted_rows[row] = 0;
}

// The general kernels take longest to compile, so they have fewer tilings.
template <class Variant, class Use>
auto with_tiles(const Demand& demand, Use use) {
  if constexpr (Variant::kWide) {
    using Narrower = std::conditional_t<Variant::kGeneral, Size512, Size384>;
    if (!fits<Size256>(demand.shape)) return with_first_fit<Narrower, Size512>(demand.shape, use);
  }
  if constexpr (Variant::kGeneral) {
    return with_first_fit<Size64, Size128, Size256>(demand.shape, use);
  } else {
    if (fits<Size64Grouped>(demand.shape) && head_bits(demand) > 0) return use(Size64Grouped{});
    return with_first_fit<Size64, Size128, Size192, Size256>(demand.shape, use);
  }
}

template <class Tiles>
SectionOrder order_of(const Demand& demand) {
  const Shape& s = demand.shape;
  const int heads = 1 << head_bits(demand);
  return SectionOrder::within_cache(
      int64_t{s.batch} * (s.heads / heads), ceil_div(s.q_len, Tiles::kRows / heads),
      s.heads / s.kv_heads / heads, int64_t{s.kv_len} * (s.head_size + s.value_size) * 2);
}

struct Workspace {
  Carver carver;
  int* queue;
  KeyParts parts;
  TileLists lists;

  template <class Tiles>
  Workspace(Tiles, const Demand& demand, void* memory)
      : carver(memory),
        queue(carver.take<int>(1)),
        parts(carver, demand.shape,
              KeyParts::bits_for(demand.shape, order_of<Tiles>(demand).count(), kLargeGpu)) {
    const int heads = 1 << head_bits(demand);
    lists = TileLists::carve(carver, demand, true, Tiles::kRows / heads, Tiles::kKeys, heads);
    lists.unaligned = true;
  }
};

template <class Tiles, class Variant>
void launch(const Call& call, const ForwardArrays& whole, const Workspace& work, Stream stream) {
  const Shape& s = call.shape;
  const ForwardArrays& arrays = work.parts.written(whole);
  const int bits = head_bits(demand_of(call)), heads = 1 << bits;
  const auto out_map = [&](void* out) {
    return tensor_map(like_out(work.parts.written(s), out), kWarpRows, heads);
  };
  const SectionOrder order = order_of<Tiles>(demand_of(call));
  const Params params{.q = tensor_map(like_q(s, call.q), Tiles::kRows, heads),
                      .k = tensor_map(like_k(s, call.k), Tiles::kKeys),
                      .v = tensor_map(like_v(s, call.v), Tiles::kKeys),
                      .out = out_map(arrays.out),
                      .out_rest = arrays.out_rest ? out_map(arrays.out_rest) : CUtensorMap{},
                      .call = call,
                      .arrays = arrays,
                      .scale = LogitScale::of(call),
                      .head_bits = bits,
                      .part_bits = work.parts.bits,
                      .order = order,
                      .queue = Queue::of_independent(work.queue, order.count() << work.parts.bits,
                                                     !call.plan.rows, call, Tiles::kPaired),
                      .lists = work.lists};
  fill_tile_lists(call, work.lists, stream);
  const bool clears = params.queue.next || whole.shifts;
  if (clears) {
    stream.launch(clear_flags, {1, 256}, work.queue, whole.shifted_rows,
                  whole.shifts ? s.batch : 0);
  }
  launch_persistent<Shared<Tiles>>(kernel<Tiles, Variant>, Tiles::kWarpgroups, params.queue, params,
                                   stream, clears);
  work.parts.merge(call, whole, stream);
}

}  // namespace forward_pass

size_t forward_bytes(const Demand& demand) {
  using namespace forward_pass;
  const auto bytes = [&](auto tiles) { return Workspace(tiles, demand, nullptr).carver.bytes(); };
  return std::max(with_tiles<Variant<__nv_bfloat16, Level::kGeneral>>(demand, bytes),
                  with_tiles<Variant<__nv_bfloat16, Level::kPlain>>(demand, bytes));
}

void forward(const Call& call, const ForwardArrays& arrays, void* workspace, Stream stream) {
  using namespace forward_pass;
  const Demand demand = demand_of(call);
  with_variant(call, [&]<class Variant>(Variant) {
    with_tiles<Variant>(demand, [&]<class Tiles>(Tiles tiles) {
      launch<Tiles, Variant>(call, arrays, Workspace(tiles, demand, workspace), stream);
    });
  });
}

}  // namespace levattn::cuda::hopper
