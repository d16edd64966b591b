#include "cuda/handlers.h"

#include "cuda/launch.h"
#include "ffi/arguments.h"

namespace levattn::cuda {
namespace {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

void check_supported(const Call& call) {
  if (call.dtype == Dtype::kFloat32) {
    throw std::invalid_argument("on a GPU, q must be bfloat16 or float16, got float32");
  }
  for (const int size : {call.shape.head_size, call.shape.value_size}) {
    // Rows are copied 16 bytes at a time.
    if (size % 8 || size > kMaxHeadSize) {
      throw std::invalid_argument("a head size must be a multiple of 8 up to 256, got " +
                                  std::to_string(size));
    }
  }
}

// The two families of kernels, each with its own workspaces.
struct Ampere {
  static void forward(const Call& call, const ForwardArrays& arrays, In, cudaStream_t stream) {
    ampere::forward(call, arrays, stream);
  }
  static void backward(const Call& call, const BackwardArrays& arrays, bool deterministic,
                       In workspace, cudaStream_t stream) {
    const size_t bytes = ampere::backward_workspace_bytes(call.shape, deterministic);
    ampere::backward(call, arrays, deterministic, workspace_data(workspace, bytes), stream);
  }
};

#ifdef LEVATTN_HOPPER
struct Hopper {
  static void forward(const Call& call, const ForwardArrays& arrays, In workspace,
                      cudaStream_t stream) {
    hopper::forward(call, arrays, workspace_data(workspace, hopper::kForwardWorkspaceBytes),
                    stream);
  }
  static void backward(const Call& call, const BackwardArrays& arrays, bool deterministic,
                       In workspace, cudaStream_t stream) {
    const size_t bytes = hopper::backward_workspace_bytes(call.shape);
    hopper::backward(call, arrays, deterministic, workspace_data(workspace, bytes), stream);
  }
};
#endif

ffi::Error run_plan(cudaStream_t stream, In band, In q_ids, In kv_ids, Out q_spans, Out kv_spans,
                    Out scattered, Out workspace) {
  return reporting_errors([&] {
    PlanArrays a;
    a.batch = scattered->element_count();
    a.q_len = axis(*q_spans, "q_spans", -2);
    a.kv_len = axis(*kv_spans, "kv_spans", -2);
    const int64_t batch = a.batch, queries = batch * a.q_len, keys = batch * a.kv_len;
    a.band = data<int>(band, "band", ffi::S32, 2 * batch);
    a.q_ids = optional_data<int>(q_ids, "q_ids", ffi::S32, queries);
    a.kv_ids = data<int>(kv_ids, "kv_ids", ffi::S32, a.q_ids ? keys : 0);
    a.q_spans = data<Span>(*q_spans, "q_spans", ffi::S32, 2 * queries);
    a.kv_spans = data<Span>(*kv_spans, "kv_spans", ffi::S32, 2 * keys);
    a.scattered = data<int>(*scattered, "scattered", ffi::S32, batch);
    const size_t bytes = a.q_ids ? plan_workspace_bytes(a.batch, a.q_len, a.kv_len) : 0;
    plan(a, workspace_data(*workspace, bytes), stream);
  });
}

template <class Family>
ffi::Error run_forward(cudaStream_t stream, CallAttributes attributes, In q, In k, In v, In q_spans,
                       In kv_spans, In scattered, In q_ids, In kv_ids, In seeds, In sinks, Out out,
                       Out lse, Out workspace) {
  return reporting_errors([&] {
    const Call call =
        read_call({q, k, v, q_spans, kv_spans, scattered, q_ids, kv_ids, seeds}, attributes);
    check_supported(call);
    Family::forward(call, read_forward_arrays(call, sinks, *out, *lse), *workspace, stream);
  });
}

template <class Family>
ffi::Error run_backward(cudaStream_t stream, CallAttributes attributes, In q, In k, In v,
                        In q_spans, In kv_spans, In scattered, In q_ids, In kv_ids, In seeds,
                        bool deterministic, In out, In d_out, In lse, Out dq, Out dk, Out dv,
                        Out stats, Out workspace) {
  return reporting_errors([&] {
    const Call call =
        read_call({q, k, v, q_spans, kv_spans, scattered, q_ids, kv_ids, seeds}, attributes);
    check_supported(call);
    Family::backward(call, read_backward_arrays(call, {out, d_out, lse, *dq, *dk, *dv, *stats}),
                     deterministic, *workspace, stream);
  });
}

auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

auto bind_forward() {
  return bind_call(bind_stream())
      .Arg<In>()   // sinks
      .Ret<In>()   // out
      .Ret<In>()   // lse
      .Ret<In>();  // workspace
}

auto bind_backward() {
  return bind_call(bind_stream())
      .Attr<bool>("deterministic")
      .Arg<In>()   // out
      .Arg<In>()   // d_out
      .Arg<In>()   // lse
      .Ret<In>()   // dq
      .Ret<In>()   // dk
      .Ret<In>()   // dv
      .Ret<In>()   // stats
      .Ret<In>();  // workspace
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_cuda_plan, run_plan,
                              bind_stream()
                                  .Arg<In>()   // band
                                  .Arg<In>()   // q_ids
                                  .Arg<In>()   // kv_ids
                                  .Ret<In>()   // q_spans
                                  .Ret<In>()   // kv_spans
                                  .Ret<In>()   // scattered
                                  .Ret<In>(),  // workspace
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_ampere_forward, run_forward<Ampere>, bind_forward(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_ampere_backward, run_backward<Ampere>, bind_backward(),
                              {ffi::Traits::kCmdBufferCompatible});
#ifdef LEVATTN_HOPPER
XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_hopper_forward, run_forward<Hopper>, bind_forward(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_hopper_backward, run_backward<Hopper>, bind_backward(),
                              {ffi::Traits::kCmdBufferCompatible});
#endif

}  // namespace levattn::cuda
