#include "cuda/launch.h"
#include "cuda/small/backward.cuh"

namespace levattn::cuda::small {
namespace {

bool has_few_keys(const Shape& s) {
  return s.kv_len <= kMostRows && size_of(s) <= kLargestForFewKeys;
}

bool has_few_queries(const Shape& s) {
  return int64_t{s.q_len} * (s.heads / s.kv_heads) <= most_rows(size_of(s));
}

}  // namespace

size_t backward_bytes(const Demand& demand) {
  if (has_few_keys(demand.shape)) return few_keys_bytes(demand.shape);
  return has_few_queries(demand.shape) ? few_queries_bytes(demand.shape) : 0;
}

void backward(const Call& call, const BackwardArrays& arrays, const Demand&, void* workspace,
              Stream stream) {
  const Shape& s = call.shape;
  if (has_few_keys(s)) return few_keys_backward({call, arrays}, workspace, stream);
  if (has_few_queries(s)) return few_queries_backward({call, arrays}, workspace, stream);
  throw std::runtime_error(
      "a small backward pass takes up to 64 keys of sizes up to 128, or few queries");
}

}  // namespace levattn::cuda::small
