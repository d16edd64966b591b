#include "ffi/arguments.h"

#include <sstream>

namespace levattn {
namespace {

// Positions are added to each other in int32.
constexpr int64_t kMaxAxis = (1 << 30) - 1;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

int checked_size(int64_t size, const char* name) {
  if (size < 1 || size > kMaxAxis) reject(name, " has an axis of ", size, ", outside 1 to 2^30");
  return static_cast<int>(size);
}

Dtype read_dtype(ffi::DataType type) {
  if (type == ffi::BF16) return Dtype::kBfloat16;
  if (type == ffi::F16) return Dtype::kFloat16;
  if (type == ffi::F32) return Dtype::kFloat32;
  reject("q must be bfloat16, float16 or float32, got ", type);
}

ffi::DataType buffer_type(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return ffi::F32;
  return dtype == Dtype::kFloat16 ? ffi::F16 : ffi::BF16;
}

Shape read_shape(const CallBuffers& b) {
  Shape s;
  s.q_len = axis(b.q, "q", -3);
  s.heads = axis(b.q, "q", -2);
  s.head_size = axis(b.q, "q", -1);
  s.kv_len = axis(b.k, "k", -3);
  s.kv_heads = axis(b.k, "k", -2);
  s.value_size = axis(b.v, "v", -1);
  s.batch = checked_size(b.q.element_count() / s.q_len / s.heads / s.head_size, "q");
  if (s.heads % s.kv_heads)
    reject(s.heads, " heads do not divide among ", s.kv_heads, " key heads");
  return s;
}

int64_t queries(const Shape& s) { return int64_t{s.batch} * s.q_len; }
int64_t keys(const Shape& s) { return int64_t{s.batch} * s.kv_len; }

// Each takes a buffer that has the shape of one of the call's four arrays.
struct Arrays {
  const Shape& s;
  ffi::DataType type;

  void* like_q(const ffi::AnyBuffer& b, const char* name) const {
    return checked_data(b, name, type, queries(s) * s.heads * s.head_size);
  }
  void* like_k(const ffi::AnyBuffer& b, const char* name) const {
    return checked_data(b, name, type, keys(s) * s.kv_heads * s.head_size);
  }
  void* like_v(const ffi::AnyBuffer& b, const char* name) const {
    return checked_data(b, name, type, keys(s) * s.kv_heads * s.value_size);
  }
  void* like_out(const ffi::AnyBuffer& b, const char* name) const {
    return checked_data(b, name, type, queries(s) * s.heads * s.value_size);
  }
};

Plan read_plan(const CallBuffers& b, const Shape& s) {
  const int* q_ids = optional_data<int>(b.q_ids, "q_ids", ffi::S32, queries(s));
  return {data<Span>(b.q_spans, "q_spans", ffi::S32, 2 * queries(s)),
          data<Span>(b.kv_spans, "kv_spans", ffi::S32, 2 * keys(s)),
          data<int>(b.scattered, "scattered", ffi::S32, s.batch), q_ids,
          data<int>(b.kv_ids, "kv_ids", ffi::S32, q_ids ? keys(s) : 0)};
}

}  // namespace

int axis(const ffi::AnyBuffer& buffer, const char* name, int index) {
  const int rank = buffer.dimensions().size();
  if (rank + index < 0) reject(name, " needs at least ", -index, " axes, got ", rank);
  return checked_size(buffer.dimensions()[rank + index], name);
}

void* checked_data(const ffi::AnyBuffer& buffer, const char* name, ffi::DataType type,
                   int64_t elements) {
  if (buffer.element_type() != type) {
    reject(name, " must be ", type, ", got ", buffer.element_type());
  }
  if (static_cast<int64_t>(buffer.element_count()) != elements) {
    reject(name, " must have ", elements, " elements, got ", buffer.element_count());
  }
  return buffer.untyped_data();
}

void* workspace_data(const ffi::AnyBuffer& buffer, size_t bytes) {
  if (buffer.size_bytes() < bytes) {
    reject("the workspace must have ", bytes, " bytes, got ", buffer.size_bytes());
  }
  return buffer.untyped_data();
}

Call read_call(const CallBuffers& b, const CallAttributes& attributes) {
  if (!(attributes.scale > 0)) reject("scale must be positive, got ", attributes.scale);
  const Shape s = read_shape(b);
  const Arrays arrays{s, b.q.element_type()};
  return {.shape = s,
          .dtype = read_dtype(arrays.type),
          .q = arrays.like_q(b.q, "q"),
          .k = arrays.like_k(b.k, "k"),
          .v = arrays.like_v(b.v, "v"),
          .plan = read_plan(b, s),
          .scale = attributes.scale,
          .soft_cap = attributes.soft_cap,
          .dropout_seeds = optional_data<uint32_t>(b.dropout_seeds, "dropout_seeds", ffi::U32,
                                                   int64_t{2} * s.batch * s.heads),
          .dropout_threshold = attributes.dropout_threshold,
          .dropout_gain = attributes.dropout_gain};
}

ForwardArrays read_forward_arrays(const Call& call, const ffi::AnyBuffer& sinks,
                                  const ffi::AnyBuffer& out, const ffi::AnyBuffer& lse) {
  const Shape& s = call.shape;
  return {optional_data<float>(sinks, "sinks", ffi::F32, int64_t{s.batch} * s.heads),
          Arrays{s, buffer_type(call.dtype)}.like_out(out, "out"),
          data<float>(lse, "lse", ffi::F32, queries(s) * s.heads)};
}

BackwardArrays read_backward_arrays(const Call& call, const BackwardBuffers& b) {
  const Shape& s = call.shape;
  const Arrays arrays{s, buffer_type(call.dtype)};
  return {.out = arrays.like_out(b.out, "out"),
          .d_out = arrays.like_out(b.d_out, "d_out"),
          .lse = data<float>(b.lse, "lse", ffi::F32, queries(s) * s.heads),
          .dq = arrays.like_q(b.dq, "dq"),
          .dk = arrays.like_k(b.dk, "dk"),
          .dv = arrays.like_v(b.dv, "dv"),
          .stats = data<float>(b.stats, "stats", ffi::F32,
                               int64_t{s.batch} * s.heads * 2 * padded_length(s.q_len))};
}

}  // namespace levattn
