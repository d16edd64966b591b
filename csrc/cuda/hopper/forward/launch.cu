#include "cuda/hopper/forward/compute.cuh"
#include "cuda/hopper/forward/load.cuh"
#include "cuda/hopper/ptx/tensor_map.cuh"
#include "cuda/launch.h"

namespace levattn::cuda::hopper {
namespace forward_pass {

template <class Tiles, class Variant>
__global__ void __launch_bounds__(block_threads(Tiles::kWarpgroups), 1)
    kernel(const __grid_constant__ Params params) {
  auto& shared = initialised_shared_memory<Shared<Tiles>>();
  const int warp = warp_index();
  if (warp < kMoverWarps) {
    become_mover<Tiles::kWarpgroups>();
    if (warp == 0) {
      schedule_and_load_queries(params, shared);
    } else if (warp == 1 && elect_one()) {
      load_keys_and_values(params, shared);
    }
  } else {
    become_computer<Tiles::kWarpgroups>();
    Compute<Tiles, Variant>(params, shared, warp - kMoverWarps).run();
  }
}

// A warp stores whole positions, so a tile holds at most a warp's 16 rows of heads.
int head_bits(int group) { return std::min(__builtin_ctz(group), 4); }

template <class Tiles>
void launch(const Call& call, const ForwardArrays& arrays, int* queue, cudaStream_t stream) {
  const Shape& s = call.shape;
  const int group = s.heads / s.kv_heads, bits = head_bits(group), heads = 1 << bits;
  const int64_t key_head_bytes = int64_t{s.kv_len} * (s.head_size + s.value_size) * 2;
  const Params params{.q = tensor_map(like_q(s, call.q), Tiles::kRows, heads),
                      .k = tensor_map(like_k(s, call.k), Tiles::kKeys),
                      .v = tensor_map(like_v(s, call.v), Tiles::kKeys),
                      .out = tensor_map(like_out(s, arrays.out), kWarpRows, heads),
                      .call = call,
                      .arrays = arrays,
                      .scale = LogitScale::of(call),
                      .head_bits = bits,
                      .order = SectionOrder::within_cache(int64_t{s.batch} * (s.heads / heads),
                                                          ceil_div(s.q_len, Tiles::kRows / heads),
                                                          group / heads, key_head_bytes),
                      .queue = queue};
  with_variant(call, [&](auto variant) {
    launch_persistent<Shared<Tiles>>(kernel<Tiles, decltype(variant)>, Tiles::kWarpgroups,
                                     params.order.count(), params, stream);
  });
}

}  // namespace forward_pass

void forward(const Call& call, const ForwardArrays& arrays, void* workspace, cudaStream_t stream) {
  using namespace forward_pass;
  check(cudaMemsetAsync(workspace, 0, kForwardWorkspaceBytes, stream), "clearing the work queue");
  const Shape& s = call.shape;
  const auto run = [&]<class Tiles>(Tiles) {
    launch<Tiles>(call, arrays, static_cast<int*>(workspace), stream);
  };
  if (fits<Size64Grouped>(s) && head_bits(s.heads / s.kv_heads) > 0) return run(Size64Grouped{});
  with_first_fit<Size64, Size128, Size192, Size256>(s, run);
}

}  // namespace levattn::cuda::hopper
