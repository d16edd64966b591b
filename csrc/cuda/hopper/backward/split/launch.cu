#include "cuda/attention/query_stats.cuh"
#include "cuda/hopper/backward/launch.h"
#include "cuda/hopper/backward/split/compute.cuh"
#include "cuda/hopper/backward/split/load.cuh"

namespace levattn::cuda::hopper::split {

template <class Pass, class Variant>
__global__ void __launch_bounds__(block_threads(kWarpgroups), 1)
    kernel(const __grid_constant__ Params params) {
  auto& shared = initialised_shared_memory<Shared<Pass>>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<kWarpgroups>();
    if (warp == 0) {
      schedule_and_load_own(params, shared);
    } else if (warp == 1 && elect_one()) {
      stream<!Pass::kOwnsQueries && !Pass::kSumsValues>(params, shared, params.streamed_qk,
                                                        shared.qk, shared.qk_ring);
    } else if (warp == 2 && elect_one()) {
      stream<Pass::kSumsValues>(params, shared, params.streamed_values, shared.values,
                                shared.value_ring);
    }
  } else {
    become_computer<kWarpgroups>();
    Compute<Pass, Variant>(params, shared, warp - kMoverWarps).run();
  }
}

template <class Pass, class Variant>
void launch_pass(const Call& call, const BackwardArrays& arrays, const Array& result, int* queue,
                 cudaStream_t stream) {
  const Shape& s = call.shape;
  const Array queries[] = {like_q(s, call.q), like_out(s, arrays.d_out)};
  const Array keys[] = {like_k(s, call.k), like_v(s, call.v)};
  const Array* own = Pass::kOwnsQueries ? queries : keys;
  const Array* streamed = Pass::kOwnsQueries ? keys : queries;
  const int group = s.heads / s.kv_heads;
  const int64_t streamed_bytes = int64_t{streamed->length} * (s.head_size + s.value_size) * 2 *
                                 (Pass::kOwnsQueries ? 1 : group);
  const Params params{.own_qk = tensor_map(own[0], kRows),
                      .own_values = tensor_map(own[1], kRows),
                      .streamed_qk = tensor_map(streamed[0], Pass::kStreamed),
                      .streamed_values = tensor_map(streamed[1], Pass::kStreamed),
                      .call = call,
                      .stats = arrays.stats,
                      .scale = LogitScale::of(call),
                      .result = result,
                      .factor = Pass::kSumsValues ? call.dropout_gain : call.scale,
                      .order = SectionOrder::within_cache(
                          int64_t{s.batch} * result.heads, ceil_div(result.length, kRows),
                          Pass::kOwnsQueries ? group : 1, streamed_bytes),
                      .queue = queue};
  launch_persistent<Shared<Pass>>(kernel<Pass, Variant>, kWarpgroups, params.order.count(), params,
                                  stream);
}

template <class Tiles, class Variant>
void launch(const Call& call, const BackwardArrays& arrays, int* queues, cudaStream_t stream) {
  const Shape& s = call.shape;
  launch_query_stats<typename Variant::T>(s, arrays, stream);
  launch_pass<typename Tiles::template Pass<Gradient::kDq>, Variant>(
      call, arrays, like_q(s, arrays.dq), queues, stream);
  launch_pass<typename Tiles::template Pass<Gradient::kDk>, Variant>(
      call, arrays, like_k(s, arrays.dk), queues + 1, stream);
  launch_pass<typename Tiles::template Pass<Gradient::kDv>, Variant>(
      call, arrays, like_v(s, arrays.dv), queues + 2, stream);
}

void backward(const Call& call, const BackwardArrays& arrays, void* workspace,
              cudaStream_t stream) {
  check(cudaMemsetAsync(workspace, 0, kWorkspaceBytes, stream), "clearing the work queues");
  with_first_fit<Size192, Size256>(call.shape, [&]<class Tiles>(Tiles) {
    with_variant(call, [&]<class Variant>(Variant) {
      launch<Tiles, Variant>(call, arrays, static_cast<int*>(workspace), stream);
    });
  });
}

}  // namespace levattn::cuda::hopper::split
