#include "cuda/attention/key_parts.h"
#include "cuda/hopper/backward/launch.h"
#include "cuda/hopper/backward/split/compute.cuh"
#include "cuda/hopper/backward/split/load.cuh"
#include "cuda/hopper/backward/split/standby.cuh"

namespace levattn::cuda::hopper::split {

template <class Pass, class Variant>
__global__ void __launch_bounds__(block_threads(kWarpgroups), 1)
    kernel(const __grid_constant__ Params params) {
  if (stands_down<Variant>(params.call)) return;
  if (threadIdx.x == 32) {
    prefetch_maps(params.own_qk, params.own_values, params.streamed_qk, params.streamed_values);
  }
  auto& shared = initialised_shared_memory<Shared<Pass>, Pass::kPaired>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<kWarpgroups>();
    if (warp == 0) {
      schedule_and_load_own<Pass>(params, shared);
    } else if (warp == 1 && elect_one()) {
      stream<Pass>(params, shared);
    }
  } else {
    become_computer<kWarpgroups>();
    const int own = warp - kMoverWarps;
    if constexpr (Pass::kOwnsQueries) {
      Compute<Pass, Gradient::kDq, Variant>(params, shared, own).run();
    } else if (own < 4) {
      Compute<Pass, Gradient::kDv, Variant>(params, shared, own).run();
    } else {
      Compute<Pass, Gradient::kDk, Variant>(params, shared, own).run();
    }
  }
}

struct Workspace {
  int* queues;  // by `Pass::kOwnsQueries`, like the lists
  TileLists lists[2];
  int part_bits;
  GradientParts dq_parts;
  size_t bytes;

  template <class Tiles>
  Workspace(Tiles, const Demand& demand, void* memory) {
    Carver carver(memory);
    queues = carver.take<int>(2);
    // Before the lists, so that the parts lie alike for a kernel and its standby.
    const Shape& s = demand.shape;
    const Extent rows = Extent::of<typename Tiles::template Pass<true>>(demand);
    const int64_t items =
        int64_t{s.batch} * s.heads / rows.heads * ceil_div(s.q_len, rows.positions);
    part_bits = KeyParts::bits_for(s, items, kLargeGpu >> Tiles::kPaired);
    dq_parts = {carver, like_q(s, nullptr), 1 << part_bits};
    const auto carve = [&]<class Pass>(Pass) {
      const Extent extent = Extent::of<Pass>(demand);
      const int heads =
          Pass::kOwnsQueries ? extent.heads : demand.shape.heads / demand.shape.kv_heads;
      lists[Pass::kOwnsQueries] = TileLists::carve(carver, demand, Pass::kOwnsQueries,
                                                   extent.positions, Pass::kStreamed, heads);
      lists[Pass::kOwnsQueries].unaligned = Pass::kOwnsQueries;
    };
    Tiles::for_each_pass(carve);
    bytes = carver.bytes();
  }
};

template <class Pass, class Variant>
void launch_pass(const Call& call, const BackwardArrays& arrays, const Workspace& work,
                 Stream stream) {
  const Shape& s = call.shape;
  const Array queries[] = {like_q(s, call.q), like_out(s, arrays.d_out)};
  const Array keys[] = {like_k(s, call.k), like_v(s, call.v)};
  const auto [dq, dk, dv] = GradientArrays(call, arrays);
  const Array& result = Pass::kOwnsQueries ? dq : dk;
  const Array* own = Pass::kOwnsQueries ? queries : keys;
  const Array* streamed = Pass::kOwnsQueries ? keys : queries;
  const int group = s.heads / s.kv_heads;
  const int64_t streamed_bytes = int64_t{streamed->length} * (s.head_size + s.value_size) * 2 *
                                 (Pass::kOwnsQueries ? 1 : group);
  const Extent extent = Extent::of<Pass>(demand_of(call));
  // Neighbours stream the same tiles at the same time, so only a part of them must stay in L2. A
  // wider section then starts the last long items earlier. In too wide a one, few run together.
  constexpr int kNeighbours = 8;
  const int sharers = Pass::kOwnsQueries ? group / extent.heads : 1;
  auto order = SectionOrder::within_cache(int64_t{s.batch} * result.heads / extent.heads,
                                          ceil_div(result.length, extent.positions), sharers,
                                          streamed_bytes / 4);
  order.width = std::min(order.width, sharers * ((kLargeGpu >> Pass::kPaired) / kNeighbours));
  const int part_bits = Pass::kOwnsQueries ? work.part_bits : 0;
  const Params params{.own_qk = tensor_map(own[0], kWarpgroupRows),
                      .own_values = tensor_map(own[1], kWarpgroupRows),
                      .streamed_qk = tensor_map(streamed[0], Pass::kStreamed),
                      .streamed_values = tensor_map(streamed[1], Pass::kStreamed),
                      .out = tensor_map(like_out(s, arrays.out), kWarpgroupRows),
                      .out_rest = arrays.out_rest
                                      ? tensor_map(like_out(s, arrays.out_rest), kWarpgroupRows)
                                      : CUtensorMap{},
                      .call = call,
                      .arrays = arrays,
                      .scale = LogitScale::of(call),
                      .result = result,
                      .dv = dv,
                      .extent = extent,
                      .order = order,
                      .queue = Queue::of(work.queues + Pass::kOwnsQueries,
                                         order.count() << part_bits, call, Pass::kPaired),
                      .lists = work.lists[Pass::kOwnsQueries],
                      .part_bits = part_bits,
                      .dq_parts = work.dq_parts};
  fill_tile_lists(call, params.lists, stream);
  launch_persistent<Shared<Pass>>(kernel<Pass, Variant>, kWarpgroups, params.queue, params, stream);
}

size_t workspace_bytes(const Demand& demand) {
  const auto bytes = [&](auto tiles) { return Workspace(tiles, demand, nullptr).bytes; };
  return std::max(with_first_fit<Size192, Size384, Size512>(demand.shape, bytes),
                  with_first_fit<Size256, Size512>(demand.shape, bytes));
}

void backward(const Call& call, const BackwardArrays& arrays, void* workspace, Stream stream) {
  GradientParts dq_parts;
  with_standby(call, [&]<class Variant>(Variant, const Call& own) {
    // The general kernels take longest to compile, so they have one tiling.
    using Smaller = std::conditional_t<Variant::kGeneral, Size256, Size192>;
    using Larger = std::conditional_t<Variant::kWide, Size512, Size256>;
    using Between = std::conditional_t<Variant::kWide && !Variant::kGeneral, Size384, Larger>;
    with_first_fit<Smaller, Size256, Between, Larger>(call.shape, [&]<class Tiles>(Tiles tiles) {
      const Workspace work(tiles, demand_of(call), workspace);
      dq_parts = work.dq_parts;
      if (!own.only_if_shifted) stream.clear(work.queues, 2 * sizeof(int));
      Tiles::for_each_pass(
          [&]<class Pass>(Pass) { launch_pass<Pass, Variant>(own, arrays, work, stream); });
    });
  });
  dq_parts.add_up(GradientArrays(call, arrays).dq, call.dtype, stream);
}

}  // namespace levattn::cuda::hopper::split
