// Describes arrays to the copy engine.
#pragma once

#include <cuda.h>

#include "call.h"

namespace levattn::cuda::hopper {

// A dense [batch, length, heads, size] array of 16-bit values.
struct Array {
  const void* data;
  int batch, length, heads, size;
};

inline Array like_q(const Shape& s, const void* data) {
  return {data, s.batch, s.q_len, s.heads, s.head_size};
}
inline Array like_k(const Shape& s, const void* data) {
  return {data, s.batch, s.kv_len, s.kv_heads, s.head_size};
}
inline Array like_v(const Shape& s, const void* data) {
  return {data, s.batch, s.kv_len, s.kv_heads, s.value_size};
}
inline Array like_out(const Shape& s, const void* data) {
  return {data, s.batch, s.q_len, s.heads, s.value_size};
}

// A map for copying one panel of a Tile. The tile's rows run over `heads` adjacent heads first,
// then over positions.
CUtensorMap tensor_map(const Array& array, int rows, int heads = 1);

}  // namespace levattn::cuda::hopper
