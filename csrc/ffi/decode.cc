#include "ffi/decode.h"

namespace levattn {

Dtype read_dtype(ffi::DataType type) {
  if (type == ffi::BF16) return Dtype::kBfloat16;
  if (type == ffi::F16) return Dtype::kFloat16;
  if (type == ffi::F32) return Dtype::kFloat32;
  reject("an input must be bfloat16, float16 or float32, got ", type);
}

namespace {

// The leading axes of an array whose others hold `inner` elements.
int read_batch(Arguments& arguments, const char* name, int64_t inner) {
  const int64_t batch = arguments.elements(name) / inner;
  if (batch < 1 || batch >= 1 << 30) reject(name, " has a batch of ", batch, ", outside 1 to 2^30");
  return static_cast<int>(batch);
}

Shape read_shape(Arguments& a) {
  Shape s;
  s.q_len = a.axis("q", -3);
  s.heads = a.axis("q", -2);
  s.head_size = a.axis("q", -1);
  s.kv_len = a.axis("k", -3);
  s.kv_heads = a.axis("k", -2);
  s.value_size = a.axis("v", -1);
  s.batch = read_batch(a, "q", int64_t{s.q_len} * s.heads * s.head_size);
  if (s.heads % s.kv_heads) {
    reject(s.heads, " heads do not divide among ", s.kv_heads, " key heads");
  }
  return s;
}

int64_t queries(const Shape& s) { return int64_t{s.batch} * s.q_len; }
int64_t keys(const Shape& s) { return int64_t{s.batch} * s.kv_len; }
int64_t heads(const Shape& s) { return int64_t{s.batch} * s.heads; }
int64_t query_rows(const Shape& s) { return queries(s) * s.heads; }
int64_t key_rows(const Shape& s) { return keys(s) * s.kv_heads; }

void* read_out_rest(Arguments& a, const Shape& s) {
  return a.optional("out_rest", ffi::BF16, query_rows(s) * s.value_size);
}

Apart read_apart(Arguments& a, const Shape& s) {
  if (!a.has("q_ids") || !a.has("apart_counts")) return {};
  const int64_t batch = s.batch;
  return {a.data<Apart::Counts>("apart_counts", ffi::S32, 2 * batch),
          a.data<Stray>("apart_strays", ffi::S32, 3 * batch * Apart::room(s.q_len, s.kv_len))};
}

// The plan's results are the passes' operands.
PlanArrays read_planned(Arguments& a, const Shape& s) {
  constexpr int kRowInts = sizeof(RowPlan) / sizeof(int);
  const int* q_ids = a.optional<int>("q_ids", ffi::S32, queries(s));
  int* q_order = a.optional<int>("q_order", ffi::S32, queries(s));
  return {.batch = s.batch,
          .q_len = s.q_len,
          .kv_len = s.kv_len,
          .q_ids = q_ids,
          .kv_ids = q_ids ? a.data<int>("kv_ids", ffi::S32, keys(s)) : nullptr,
          .q_spans = a.data<Span>("q_spans", ffi::S32, 2 * queries(s)),
          .kv_spans = a.optional<Span>("kv_spans", ffi::S32, 2 * keys(s)),
          .rows = a.data<RowPlan>("rows", ffi::S32, int64_t{kRowInts} * s.batch),
          .strays = a.optional<int>("strays", ffi::S32, queries(s) + keys(s)),
          .q_order = q_order,
          .kv_order = q_order ? a.data<int>("kv_order", ffi::S32, keys(s)) : nullptr,
          .apart = read_apart(a, s)};
}

}  // namespace

PlanArrays read_plan_arrays(Arguments& a) {
  Shape s{.q_len = a.axis("spans", -2), .kv_len = a.attribute<int32_t>("kv_len")};
  if (s.kv_len < 1 || s.kv_len >= 1 << 30) reject("kv_len is ", s.kv_len, ", outside 1 to 2^30");
  s.batch = read_batch(a, "spans", 2 * s.q_len);
  PlanArrays arrays = read_planned(a, s);
  arrays.spans = a.data<Span>("spans", ffi::S32, 2 * queries(s));
  return arrays;
}

PagedCall read_paged_call(Arguments& a) {
  PagedCall c{.tokens = a.axis("q", -3),
              .heads = a.axis("q", -2),
              .kv_heads = a.axis("cache", -2) / 2,
              .size = a.axis("q", -1),
              .pages = a.axis("cache", -4),
              .page_size = a.axis("cache", -3),
              .sequences = a.axis("page_indices", -2),
              .pages_per_sequence = a.axis("page_indices", -1),
              .dtype = read_dtype(a.type("q")),
              .cache_dtype = read_dtype(a.type("cache"))};
  if (c.kv_heads == 0 || c.heads % c.kv_heads) {
    reject(c.heads, " heads do not divide among ", c.kv_heads, " key heads");
  }
  const int64_t slots = int64_t{c.pages} * c.page_size, rows = int64_t{c.tokens} * c.heads;
  if (std::max({slots, rows, int64_t{c.pages_per_sequence} * c.page_size}) >= 1 << 30) {
    reject("the cache, the queries and a sequence must each have fewer than 2^30 rows");
  }
  c.q = a.data("q", a.type("q"), rows * c.size);
  c.cache = a.data("cache", a.type("cache"), slots * 2 * c.kv_heads * c.size);
  c.kv_lens = a.data<int>("kv_lens", ffi::S32, c.sequences);
  c.page_indices =
      a.data<int>("page_indices", ffi::S32, int64_t{c.sequences} * c.pages_per_sequence);
  c.cu_q_lens = a.data<int>("cu_q_lens", ffi::S32, c.sequences + 1);
  c.num_seqs = a.data<int>("num_seqs", ffi::S32, 1);
  c.sinks = a.optional<float>("sinks", ffi::F32, c.heads);
  c.scale = a.attribute<float>("scale");
  if (!(c.scale > 0)) reject("scale must be positive, got ", c.scale);
  c.soft_cap = a.attribute<float>("soft_cap");
  c.window = std::clamp(a.attribute<int32_t>("window"), 1, 1 << 30);
  c.out = a.data("out", a.type("q"), rows * c.size);
  return c;
}

Call read_unplanned_call(Arguments& a) {
  const float scale = a.attribute<float>("scale");
  if (!(scale > 0)) reject("scale must be positive, got ", scale);
  const Shape s = read_shape(a);
  const ffi::DataType type = a.type("q");
  const bool float_bias = !a.has("bias") || a.type("bias") == ffi::F32;
  const float* slopes = a.optional<float>("slopes", ffi::F32, heads(s));
  return {
      .shape = s,
      .dtype = read_dtype(type),
      .q = a.data("q", type, query_rows(s) * s.head_size),
      .k = a.data("k", type, key_rows(s) * s.head_size),
      .v = a.data("v", type, key_rows(s) * s.value_size),
      .scale = scale,
      .soft_cap = a.attribute<float>("soft_cap"),
      .dropout_seeds = a.optional<uint32_t>("dropout_seeds", ffi::U32, 2 * heads(s)),
      .dropout_threshold = a.attribute<uint32_t>("dropout_threshold"),
      .dropout_gain = a.attribute<float>("dropout_gain"),
      .beside_traffic = a.attribute<bool>("beside_traffic"),
      .mask = read_dense<const uint8_t>(a, "mask", ffi::PRED, s, s.q_len, s.kv_len),
      .bias = read_dense<const void>(a, "bias", float_bias ? ffi::F32 : type, s, s.q_len, s.kv_len),
      .float_bias = float_bias,
      .slopes = slopes,
      .diagonals = slopes ? a.data<int>("diagonals", ffi::S32, s.batch) : nullptr};
}

Call read_call(Arguments& a) {
  Call call = read_unplanned_call(a);
  const PlanArrays p = read_planned(a, call.shape);
  call.plan = {p.q_spans, p.kv_spans, p.rows,     p.q_ids, p.kv_ids,
               p.strays,  p.q_order,  p.kv_order, p.apart};
  return call;
}

ForwardArrays read_forward_arrays(Arguments& a, const Call& call) {
  const Shape& s = call.shape;
  float* shifts = a.optional<float>("shifts", ffi::F32, query_rows(s));
  return {.sinks = a.optional<float>("sinks", ffi::F32, heads(s)),
          .out = a.data("out", a.type("q"), query_rows(s) * s.value_size),
          .out_rest = read_out_rest(a, s),
          .lse = a.optional<float>("lse", ffi::F32, query_rows(s)),
          .shifts = shifts,
          .log_sums = shifts ? a.data<float>("log_sums", ffi::F32, query_rows(s)) : nullptr};
}

BackwardArrays read_saved_arrays(Arguments& a, Call& call) {
  const Shape& s = call.shape;
  call.shifts = {.data = a.data<float>("shifts", ffi::F32, query_rows(s)),
                 .query_stride = 1,
                 .entry_stride = int64_t{s.heads} * s.q_len,
                 .head_stride = s.q_len};
  return {.out = a.data("out", a.type("q"), query_rows(s) * s.value_size),
          .out_rest = read_out_rest(a, s),
          .d_out = a.data("d_out", a.type("q"), query_rows(s) * s.value_size),
          .log_sums = a.data<float>("log_sums", ffi::F32, query_rows(s)),
          .d_lse = a.optional<float>("d_lse", ffi::F32, query_rows(s))};
}

BackwardArrays read_backward_arrays(Arguments& a, Call& call) {
  const Shape& s = call.shape;
  const ffi::DataType type = call.head_scales ? ffi::F32 : a.type("q");
  const int64_t padded_rows = heads(s) * padded_length(s.q_len);
  BackwardArrays arrays = read_saved_arrays(a, call);
  if (call.head_scales) {
    arrays.query_factors = a.data<uint16_t>("query_factors", ffi::BF16, padded_rows);
  }
  arrays.float_keys = type == ffi::F32 || a.type("dk") == ffi::F32;
  const ffi::DataType key_type = arrays.float_keys ? ffi::F32 : type;
  arrays.dq = a.data("dq", type, query_rows(s) * s.head_size);
  arrays.dk = a.data("dk", key_type, key_rows(s) * s.head_size);
  arrays.dv = a.data("dv", key_type, key_rows(s) * s.value_size);
  arrays.stats = a.data<float>("stats", ffi::F32, 2 * padded_rows);
  return arrays;
}

ScoreSums read_score_sums(Arguments& a, const Call& call) {
  const int rows = a.axis("sums", -2), keys = a.axis("sums", -1);
  const int slices = a.attribute<int32_t>("slices");
  if (slices < 1 || rows % slices) reject(slices, " slices do not divide ", rows, " rows of sums");
  const bool by_distance = a.attribute<bool>("by_distance");
  if (by_distance && !call.slopes) reject("sums by distance need slopes");
  return {read_dense<float>(a, "sums", ffi::F32, call.shape, rows, keys),
          rows / slices,
          keys,
          slices,
          by_distance,
          call.head_scales ? a.data<float>("gains", ffi::F32, heads(call.shape)) : nullptr};
}

}  // namespace levattn
