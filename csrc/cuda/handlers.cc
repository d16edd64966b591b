#include "cuda/launch.h"
#include "cuda/primitives/portable.h"
#include "ffi/decode.h"
#include "ffi/handler.h"
#include "ffi/target.h"

namespace levattn::cuda {
namespace {

// Rows are copied 16 bytes at a time.
void check_size(int size, int largest = kMaxHeadSize) {
  if (size % 8 || size > largest) {
    reject("a head size must be a multiple of 8 up to ", largest, ", got ", size);
  }
}

Dense<const void> read_lines(Arguments& arguments, const char* name, const Call& call, int count,
                             int length) {
  if (!arguments.has(name)) return {};
  const auto lines = read_dense<const void>(arguments, name, arguments.type("bias"), call.shape,
                                            count, padded_length(length));
  if (!lines.key_stride) reject(name, " must have whole lines");
  return lines;
}

// What every kernel may take beside the arrays that a CPU's does.
void read_options(Arguments& arguments, Call& call, int largest_size) {
  const Shape& s = call.shape;
  check_size(s.head_size, largest_size);
  check_size(s.value_size, largest_size);
  call.query_lines = read_lines(arguments, "query_lines", call, s.q_len, s.kv_len);
  call.key_lines = read_lines(arguments, "key_lines", call, s.kv_len, s.q_len);
  if (call.dtype == Dtype::kFloat16) {
    call.head_scales =
        arguments.optional<float>("head_scales", ffi::F32, int64_t{s.batch} * s.heads);
  }
}

void require_16_bits(const Call& call) {
  if (call.dtype == Dtype::kFloat32) reject("on a GPU, q must be bfloat16 or float16, got float32");
}

template <class AnyPlan>
void require_gpu_plan(const AnyPlan& plan) {
  if (!plan.kv_spans) reject("the array kv_spans is missing");
  if (plan.q_ids && !plan.strays) reject("the array strays is missing");
}

void check_strays_apart(const Call& call) {
  check_size(call.shape.head_size);
  check_size(call.shape.value_size);
  if (call.mask.data || call.bias.data || call.slopes || call.dropout_seeds) {
    reject("apart_counts must not come with a mask, a bias, slopes or dropout");
  }
}

Call read_gpu_call(Arguments& arguments, int largest_size) {
  Call call = read_call(arguments);
  const Shape& s = call.shape;
  require_gpu_plan(call.plan);
  require_16_bits(call);
  read_options(arguments, call, largest_size);
  if (call.plan.apart.counts) check_strays_apart(call);
  if (call.mask.data) {
    call.mask_cells =
        read_dense<const uint8_t>(arguments, "mask_cells", ffi::U8, s, ceil_div(s.q_len, kCellSize),
                                  ceil_div(s.kv_len, kCellSize));
    call.query_bits = read_dense<const uint32_t>(arguments, "query_bits", ffi::U32, s, s.q_len,
                                                 bit_words(s.kv_len));
    call.key_bits = read_dense<const uint32_t>(arguments, "key_bits", ffi::U32, s, s.kv_len,
                                               bit_words(s.q_len));
    if (!call.mask_cells.data || !call.query_bits.data || !call.key_bits.data) {
      reject("a mask needs the arrays mask_cells, query_bits and key_bits");
    }
  }
  return call;
}

// Hopper's forward needs no plan if every query sees every key.
Call read_call_if_planned(Arguments& arguments, int largest_size) {
  if (arguments.has("q_spans") || arguments.has("mask")) {
    return read_gpu_call(arguments, largest_size);
  }
  Call call = read_unplanned_call(arguments);
  require_16_bits(call);
  read_options(arguments, call, largest_size);
  return call;
}

Call read_small_call(Arguments& arguments, int largest_size) {
  Call call = read_unplanned_call(arguments);
  read_options(arguments, call, largest_size);
  if (!arguments.has("span_begins")) return call;
  const int64_t queries = int64_t{call.shape.batch} * call.shape.q_len;
  call.span_begins = arguments.data<int>("span_begins", ffi::S32, queries);
  call.span_ends = arguments.data<int>("span_ends", ffi::S32, queries);
  return call;
}

int* read_shifted_rows(Arguments& arguments, const Call& call) {
  return arguments.data<int>("shifted_rows", ffi::S32, call.shape.batch);
}

void run_plan(Arguments& arguments, Stream stream) {
  const PlanArrays a = read_plan_arrays(arguments);
  require_gpu_plan(a);
  const Demand demand{.shape = {a.batch, a.q_len, a.kv_len}, .packed = a.q_ids != nullptr};
  plan(a, arguments.finish(plan_workspace_bytes(demand)), stream);
}

void run_mask(Arguments& a, Stream stream) {
  const int queries = a.axis("mask", -2), keys = a.axis("mask", -1);
  const int64_t count = checked_count(a.elements("mask") / queries / keys);
  const int64_t cells = count * ceil_div(queries, kCellSize) * ceil_div(keys, kCellSize);
  const MaskArrays arrays{
      int(count),
      queries,
      keys,
      a.data<uint8_t>("mask", ffi::PRED, count * queries * keys),
      a.data<uint8_t>("mask_cells", ffi::U8, cells),
      a.data<uint32_t>("query_bits", ffi::U32, count * queries * bit_words(keys)),
      a.data<uint32_t>("key_bits", ffi::U32, count * keys * bit_words(queries))};
  a.finish(0);
  pack_mask(arrays, stream);
}

void run_bias(Arguments& a, Stream stream) {
  const int order = a.attribute<int32_t>("order");
  if (order < 0 || order > int(BiasOrder::kGradient)) reject("order must be 0 to 2, got ", order);
  const int64_t count = a.elements("from") / a.axis("from", -2) / a.axis("from", -1);
  const auto read = [&](const char* name, ffi::DataType type) {
    const int rows = a.axis(name, -2), columns = a.axis(name, -1);
    return Rearrangement::Matrices{a.data(name, type, count * rows * columns), read_dtype(type),
                                   rows, columns};
  };
  const ffi::DataType type = a.type("from");
  const Rearrangement arrays{BiasOrder(order), count, read("from", type),
                             read("to", type == ffi::F32 ? a.type("to") : type)};
  a.finish(0);
  rearrange_bias(arrays, stream);
}

void read_exponents(Arguments& a, const Shape& s, BackwardArrays& arrays) {
  const int64_t keys = int64_t{s.batch} * s.kv_len * s.kv_heads;
  arrays.dq_exponents = a.data<int>("dq_exponents", ffi::S32, int64_t{s.batch} * s.q_len * s.heads);
  arrays.dk_exponents = a.data<int>("dk_exponents", ffi::S32, keys);
  arrays.dv_exponents = a.data<int>("dv_exponents", ffi::S32, keys);
}

// It is cleared, as a kernel visits only the tiles in which something is visible.
template <class T>
Dense<T> read_bias_result(Arguments& a, const char* name, ffi::DataType type, const Shape& s,
                          int lines, int length, Stream stream) {
  if (!a.has(name)) return {};
  const auto result = read_dense<T>(a, name, type, s, lines, length);
  if (!result.key_stride) reject(name, " must have whole lines");
  stream.clear(result.data, a.elements(name) * sizeof(T));
  return result;
}

void read_bias_results(Arguments& a, const Shape& s, BackwardArrays& arrays, Stream stream) {
  arrays.bias_sums = read_bias_result<float>(a, "bias_sums", ffi::F32, s, s.kv_len,
                                             padded_length(s.q_len), stream);
  arrays.d_bias = read_bias_result<uint16_t>(a, "d_bias", a.type("q"), s, s.q_len,
                                             ceil_div(s.kv_len, 4) * 4, stream);
}

template <const Family& kFamily, Call kRead(Arguments&, int) = read_gpu_call>
void run_forward(Arguments& arguments, Stream stream) {
  const Call call = kRead(arguments, kFamily.largest_size);
  ForwardArrays arrays = read_forward_arrays(arguments, call);
  if (arrays.shifts) arrays.shifted_rows = read_shifted_rows(arguments, call);
  void* workspace = arguments.finish(kFamily.forward_bytes(demand_of(call)));
  kFamily.forward(call, arrays, workspace, stream);
  if (call.plan.apart.counts) strays::forward(call, arrays, stream);
}

template <const Family& kFamily, Call kRead(Arguments&, int) = read_gpu_call>
void run_backward(Arguments& arguments, Stream stream) {
  Call call = kRead(arguments, kFamily.largest_size);
  require_16_bits(call);
  call.as_large = arguments.attribute<bool>("as_large");
  call.shifted_rows = read_shifted_rows(arguments, call);
  BackwardArrays arrays = read_backward_arrays(arguments, call);
  if (call.head_scales) read_exponents(arguments, call.shape, arrays);
  if (call.bias.data && kFamily.sums_bias(call.shape)) {
    read_bias_results(arguments, call.shape, arrays, stream);
  }
  const Demand demand =
      demand_of(call, arguments.attribute<bool>("deterministic"), arrays.float_keys);
  kFamily.backward(call, arrays, demand, arguments.finish(kFamily.backward_bytes(demand)), stream);
  if (call.plan.apart.counts) strays::backward(call, arrays, stream);
}

// A target of its own, so that a constant bias costs no gradient.
void run_score_sums(Arguments& arguments, Stream stream) {
  Call call = read_gpu_call(arguments, kMaxHeadSize);
  call.shifted_rows = read_shifted_rows(arguments, call);
  const BackwardArrays arrays = read_saved_arrays(arguments, call);
  const ScoreSums sums = read_score_sums(arguments, call);
  if ((sums.queries != kFold && sums.queries != call.shape.q_len) ||
      (sums.keys != kFold && sums.keys != call.shape.kv_len)) {
    reject("the last two axes of sums must be ", kFold, " or the lengths, got ", sums.queries,
           " and ", sums.keys);
  }
  sum_score_gradient(call, arrays, sums, arguments.finish(score_sums_bytes(demand_of(call))),
                     stream);
}

template <PagedAttention* kRun>
void run_paged(Arguments& arguments, Stream stream) {
  const PagedCall call = read_paged_call(arguments);
  check_size(call.size);
  if (call.dtype != Dtype::kFloat32 && call.dtype != call.cache_dtype) {
    reject("on a GPU, q must be float32 or of the cache's dtype");
  }
  kRun(call, arguments.finish(paged::workspace_bytes(demand_of(call.as_one_row()))), stream);
}

template <auto kRun>
void launch_kernels(Arguments& arguments, cudaStream_t stream) {
  arguments.optional<int>("ticket", ffi::S32, 1);
  kRun(arguments, Stream(stream, false));
}

template <auto kRun>
void load_kernels(Arguments& arguments, cudaStream_t stream) {
  arguments.expand_stand_ins(arguments.data("ticket", ffi::S32, 1));
  kRun(arguments, Stream(stream, true));
}

// XLA cannot put a call that enqueues nothing into a CUDA graph.
void write_ticket(Arguments& arguments, cudaStream_t stream) {
  Stream(stream, false).clear(arguments.data("ticket", ffi::S32, 1), sizeof(int));
}

template <auto kRun, ffi::ExecutionStage kStage = ffi::ExecutionStage::kExecute>
constexpr XLA_FFI_Handler* kHandler =
    handler<kStage, ffi::PlatformStream<cudaStream_t>, kRun, ffi::Traits::kCmdBufferCompatible>;

template <auto kRun>
Target target(const char* name, WorkspaceBytes* workspace_bytes) {
  return {name,
          kHandler<launch_kernels<kRun>>,
          workspace_bytes,
          {kHandler<load_kernels<kRun>, ffi::ExecutionStage::kInitialize>, kHandler<write_ticket>}};
}

}  // namespace

std::vector<Target> targets() {
  return {
      target<run_plan>("levattn_ampere_plan", plan_workspace_bytes),
      target<run_forward<kAmpere>>("levattn_ampere_forward", kAmpere.forward_bytes),
      target<run_backward<kAmpere>>("levattn_ampere_backward", kAmpere.backward_bytes),
      target<run_score_sums>("levattn_ampere_score_sums", score_sums_bytes),
      target<run_paged<ampere::paged_attention>>("levattn_ampere_paged", paged::workspace_bytes),
      target<run_mask>("levattn_gpu_mask", no_workspace),
      target<run_bias>("levattn_gpu_bias", no_workspace),
      target<run_forward<kSmall, read_small_call>>("levattn_gpu_small_forward",
                                                   kSmall.forward_bytes),
      target<run_backward<kSmall, read_small_call>>("levattn_gpu_small_backward",
                                                    kSmall.backward_bytes),
#ifdef LEVATTN_HOPPER
      target<run_plan>("levattn_hopper_plan", plan_workspace_bytes),
      target<run_forward<kHopper, read_call_if_planned>>("levattn_hopper_forward",
                                                         kHopper.forward_bytes),
      target<run_backward<kHopper>>("levattn_hopper_backward", kHopper.backward_bytes),
      target<run_score_sums>("levattn_hopper_score_sums", score_sums_bytes),
      target<run_paged<hopper::paged_attention>>("levattn_hopper_paged", paged::workspace_bytes),
#endif
  };
}

}  // namespace levattn::cuda
