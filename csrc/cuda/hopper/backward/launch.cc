#include "cuda/hopper/backward/launch.h"

#include <algorithm>

namespace levattn::cuda::hopper {

bool sums_bias(const Shape& shape) { return fused::holds(shape); }

size_t backward_bytes(const Demand& demand) {
  const auto usual = fused::holds(demand.shape) ? fused::workspace_bytes : split::workspace_bytes;
  return std::max(
      {usual(demand), tiny::workspace_bytes(demand), one_tile::workspace_bytes(demand)});
}

void backward(const Call& call, const BackwardArrays& arrays, const Demand& demand, void* workspace,
              Stream stream) {
  if (tiny::takes(call)) {
    tiny::backward(call, arrays, workspace, stream);
  } else if (one_tile::takes(call, demand)) {
    one_tile::backward(call, arrays, workspace, stream);
  } else if (fused::holds(call.shape)) {
    fused::backward(call, arrays, demand, workspace, stream);
  } else {
    split::backward(call, arrays, workspace, stream);
  }
}

}  // namespace levattn::cuda::hopper
