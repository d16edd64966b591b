// The backward passes for small calls.
#pragma once

#include <algorithm>

#include "cuda/attention/backward_params.cuh"
#include "cuda/primitives/stream.h"

namespace levattn::cuda::small {

inline constexpr int kMostRows = 64;

inline int size_of(const Shape& s) { return std::max(s.head_size, s.value_size); }

// For up to `kMostRows` keys, and heads up to this size.
inline constexpr int kLargestForFewKeys = 128;
size_t few_keys_bytes(const Shape& shape);
void few_keys_backward(const BackwardParams& params, void* workspace, Stream stream);

// For any number of keys, if the queries and the heads of a group make at most this many rows. With
// more, the products would take longer than the memory traffic.
constexpr int most_rows(int size) { return kMostRows / (size <= 64 ? 1 : size <= 128 ? 2 : 4); }
size_t few_queries_bytes(const Shape& shape);
void few_queries_backward(const BackwardParams& params, void* workspace, Stream stream);

}  // namespace levattn::cuda::small
