#include "cuda/launch.h"
#include "cuda/primitives/portable.h"
#include "ffi/decode.h"
#include "ffi/handler.h"
#include "ffi/target.h"

namespace levattn::cuda {
namespace {

// Rows are copied 16 bytes at a time.
void check_size(int size) {
  if (size % 8 || size > kMaxHeadSize) {
    reject("a head size must be a multiple of 8 up to 256, got ", size);
  }
}

Call read_gpu_call(Arguments& arguments) {
  Call call = read_call(arguments);
  const Shape& s = call.shape;
  if (!call.plan.kv_spans) reject("the array kv_spans is missing");
  if (call.dtype == Dtype::kFloat32) reject("on a GPU, q must be bfloat16 or float16, got float32");
  check_size(s.head_size);
  check_size(s.value_size);
  if (call.mask.data) {
    call.mask_cells =
        read_dense<const uint8_t>(arguments, "mask_cells", ffi::U8, s, ceil_div(s.q_len, kCellSize),
                                  ceil_div(s.kv_len, kCellSize));
    if (!call.mask_cells.data) reject("the array mask_cells is missing");
  }
  if (call.dtype == Dtype::kFloat16) {
    call.head_scales =
        arguments.optional<float>("head_scales", ffi::F32, int64_t{s.batch} * s.heads);
  }
  return call;
}

void run_plan(Arguments& arguments, cudaStream_t stream) {
  const PlanArrays a = read_plan_arrays(arguments);
  if (!a.kv_spans) reject("the array kv_spans is missing");
  const Demand demand{.shape = {a.batch, a.q_len, a.kv_len}, .packed = a.q_ids != nullptr};
  plan(a, arguments.finish(plan_workspace_bytes(demand)), stream);
}

template <const Family& kFamily>
void run_forward(Arguments& arguments, cudaStream_t stream) {
  const Call call = read_gpu_call(arguments);
  const ForwardArrays arrays = read_forward_arrays(arguments, call);
  kFamily.forward(call, arrays, arguments.finish(kFamily.forward_bytes(demand_of(call))), stream);
}

template <const Family& kFamily>
void run_backward(Arguments& arguments, cudaStream_t stream) {
  const Call call = read_gpu_call(arguments);
  const BackwardArrays arrays = read_backward_arrays(arguments, call);
  const bool deterministic = arguments.attribute<bool>("deterministic");
  void* workspace = arguments.finish(kFamily.backward_bytes(demand_of(call, deterministic)));
  kFamily.backward(call, arrays, deterministic, workspace, stream);
}

// A target of its own, so that a constant bias costs no gradient.
void run_score_sums(Arguments& arguments, cudaStream_t stream) {
  const Call call = read_gpu_call(arguments);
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
void run_paged(Arguments& arguments, cudaStream_t stream) {
  const PagedCall call = read_paged_call(arguments);
  check_size(call.size);
  if (call.dtype != Dtype::kFloat32 && call.dtype != call.cache_dtype) {
    reject("on a GPU, q must be float32 or of the cache's dtype");
  }
  kRun(call, arguments.finish(paged::workspace_bytes(demand_of(call.as_one_row()))), stream);
}

template <auto kRun>
constexpr XLA_FFI_Handler* kHandler =
    handler<ffi::PlatformStream<cudaStream_t>, kRun, ffi::Traits::kCmdBufferCompatible>;

}  // namespace

std::vector<Target> targets() {
  return {
      {"levattn_ampere_plan", kHandler<run_plan>, plan_workspace_bytes},
      {"levattn_ampere_forward", kHandler<run_forward<kAmpere>>, kAmpere.forward_bytes},
      {"levattn_ampere_backward", kHandler<run_backward<kAmpere>>, kAmpere.backward_bytes},
      {"levattn_ampere_score_sums", kHandler<run_score_sums>, score_sums_bytes},
      {"levattn_ampere_paged", kHandler<run_paged<ampere::paged_attention>>,
       paged::workspace_bytes},
#ifdef LEVATTN_HOPPER
      {"levattn_hopper_paged", kHandler<run_paged<hopper::paged_attention>>,
       paged::workspace_bytes},
      {"levattn_hopper_plan", kHandler<run_plan>, plan_workspace_bytes},
      {"levattn_hopper_forward", kHandler<run_forward<kHopper>>, kHopper.forward_bytes},
      {"levattn_hopper_backward", kHandler<run_backward<kHopper>>, kHopper.backward_bytes},
      {"levattn_hopper_score_sums", kHandler<run_score_sums>, score_sums_bytes},
#endif
  };
}

}  // namespace levattn::cuda
