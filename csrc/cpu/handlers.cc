// The handlers take the arguments of the CUDA ones, and after them, optionally, a mask and a bias.
#include "cpu/handlers.h"

#include <algorithm>
#include <string>
#include <utility>

#include "cpu/passes.h"
#include "cpu/plan.h"
#include "ffi/arguments.h"

namespace levattn::cpu {
namespace {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;
using std::to_string;

Workers borrow(ffi::ThreadPool& pool) {
  return {static_cast<int>(std::max<int64_t>(pool.num_threads(), 1)),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

template <class T>
Dense<const T> read_dense(const In& buffer, const char* name, ffi::DataType type, const Shape& s) {
  if (buffer.element_count() == 0) return {};
  int64_t elements = 1;
  const auto stride = [&](int index, int full) -> int64_t {
    const int size = axis(buffer, name, index);
    if (size != 1 && size != full) {
      throw std::invalid_argument("axis " + to_string(index) + " of " + name + " must be 1 or " +
                                  to_string(full) + ", got " + to_string(size));
    }
    const int64_t inner = std::exchange(elements, elements * size);
    return size == 1 ? 0 : inner;
  };
  Dense<const T> dense;
  dense.key_stride = stride(-1, s.kv_len);
  dense.query_stride = stride(-2, s.q_len);
  dense.head_stride = stride(-3, s.heads);
  dense.entry_stride = elements;
  // Under vmap, a batch axis of 1 follows full ones.
  const int64_t entries = buffer.element_count() / elements;
  if (s.batch % entries) {
    throw std::invalid_argument(std::string(name) + " has a batch of " + to_string(entries) +
                                ", which does not divide " + to_string(s.batch));
  }
  dense.examples_per_entry = s.batch / entries;
  dense.data = data<T>(buffer, name, type, entries * elements);
  return dense;
}

Job read_job(const CallBuffers& buffers, const CallAttributes& attributes,
             const ffi::RemainingArgs& rest) {
  Job job{read_call(buffers, attributes), {}, {}};
  if (rest.empty()) return job;
  if (rest.size() != 2) {
    throw std::invalid_argument("only a mask and a bias may follow the other operands, got " +
                                to_string(rest.size()) + " more");
  }
  job.mask = read_dense<uint8_t>(*rest.get<In>(0), "mask", ffi::PRED, job.shape);
  job.bias = read_dense<float>(*rest.get<In>(1), "bias", ffi::F32, job.shape);
  return job;
}

ffi::Error run_plan(ffi::ThreadPool pool, In band, In q_ids, In kv_ids, Out q_spans, Out kv_spans,
                    Out scattered, Out /*workspace*/) {
  return reporting_errors([&] {
    const int64_t batch = scattered->element_count();
    const auto read_side = [&](const In& ids, const char* ids_name, const In& spans,
                               const char* spans_name) -> PlanSide {
      const int length = axis(spans, spans_name, -2);
      const bool packed = q_ids.element_count() != 0;
      const int* given = data<int>(ids, ids_name, ffi::S32, packed ? batch * length : 0);
      return {length, packed ? given : nullptr,
              data<Span>(spans, spans_name, ffi::S32, 2 * batch * length)};
    };
    const PlanSide queries = read_side(q_ids, "q_ids", *q_spans, "q_spans");
    const PlanSide keys = read_side(kv_ids, "kv_ids", *kv_spans, "kv_spans");
    const int* bands = data<int>(band, "band", ffi::S32, 2 * batch);
    int* flags = data<int>(*scattered, "scattered", ffi::S32, batch);

    borrow(pool).run(batch, [&](int64_t b) {
      const auto example = [b](const PlanSide& all) -> PlanSide {
        return {all.length, all.ids ? all.ids + b * all.length : nullptr,
                all.spans + b * all.length};
      };
      flags[b] = plan(bands[2 * b], bands[2 * b + 1], example(queries), example(keys));
    });
  });
}

ffi::Error run_forward(ffi::ThreadPool pool, CallAttributes attributes, In q, In k, In v,
                       In q_spans, In kv_spans, In scattered, In q_ids, In kv_ids, In seeds,
                       In sinks, ffi::RemainingArgs rest, Out out, Out lse, Out /*workspace*/) {
  return reporting_errors([&] {
    const Job job =
        read_job({q, k, v, q_spans, kv_spans, scattered, q_ids, kv_ids, seeds}, attributes, rest);
    forward(job, read_forward_arrays(job, sinks, *out, *lse), borrow(pool));
  });
}

// It is deterministic whether or not it is asked to be.
ffi::Error run_backward(ffi::ThreadPool pool, CallAttributes attributes, In q, In k, In v,
                        In q_spans, In kv_spans, In scattered, In q_ids, In kv_ids, In seeds,
                        bool /*deterministic*/, In out, In d_out, In lse, ffi::RemainingArgs rest,
                        Out dq, Out dk, Out dv, Out stats, Out workspace) {
  return reporting_errors([&] {
    const Job job =
        read_job({q, k, v, q_spans, kv_spans, scattered, q_ids, kv_ids, seeds}, attributes, rest);
    backward(job, read_backward_arrays(job, {out, d_out, lse, *dq, *dk, *dv, *stats}),
             workspace_data(*workspace, backward_workspace_bytes(job.shape, job.dtype)),
             borrow(pool));
  });
}

// A target of its own, which XLA removes when the bias is a constant.
ffi::Error run_bias_gradient(ffi::ThreadPool pool, CallAttributes attributes, In q, In k, In v,
                             In q_spans, In kv_spans, In scattered, In q_ids, In kv_ids, In seeds,
                             In out, In d_out, In lse, ffi::RemainingArgs rest, Out d_bias,
                             Out /*workspace*/) {
  return reporting_errors([&] {
    const Job job =
        read_job({q, k, v, q_spans, kv_spans, scattered, q_ids, kv_ids, seeds}, attributes, rest);
    if (!job.bias.data) throw std::invalid_argument("the gradient of a bias needs a bias");
    const Shape& s = job.shape;
    const int64_t rows = int64_t{s.batch} * s.heads * s.q_len;
    BackwardArrays arrays{};
    arrays.out = checked_data(out, "out", q.element_type(), rows * s.value_size);
    arrays.d_out = checked_data(d_out, "d_out", q.element_type(), rows * s.value_size);
    arrays.lse = data<float>(lse, "lse", ffi::F32, rows);
    const int64_t elements = s.batch / job.bias.examples_per_entry * job.bias.entry_stride;
    bias_gradient(job, arrays, data<float>(*d_bias, "d_bias", ffi::F32, elements), borrow(pool));
  });
}

auto bind_pool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_cpu_plan, run_plan,
                              bind_pool()
                                  .Arg<In>()    // band
                                  .Arg<In>()    // q_ids
                                  .Arg<In>()    // kv_ids
                                  .Ret<In>()    // q_spans
                                  .Ret<In>()    // kv_spans
                                  .Ret<In>()    // scattered
                                  .Ret<In>());  // workspace

XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_cpu_forward, run_forward,
                              bind_call(bind_pool())
                                  .Arg<In>()        // sinks
                                  .RemainingArgs()  // mask, bias
                                  .Ret<In>()        // out
                                  .Ret<In>()        // lse
                                  .Ret<In>());      // workspace

XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_cpu_backward, run_backward,
                              bind_call(bind_pool())
                                  .Attr<bool>("deterministic")
                                  .Arg<In>()        // out
                                  .Arg<In>()        // d_out
                                  .Arg<In>()        // lse
                                  .RemainingArgs()  // mask, bias
                                  .Ret<In>()        // dq
                                  .Ret<In>()        // dk
                                  .Ret<In>()        // dv
                                  .Ret<In>()        // stats
                                  .Ret<In>());      // workspace

XLA_FFI_DEFINE_HANDLER_SYMBOL(levattn_cpu_bias_gradient, run_bias_gradient,
                              bind_call(bind_pool())
                                  .Arg<In>()        // out
                                  .Arg<In>()        // d_out
                                  .Arg<In>()        // lse
                                  .RemainingArgs()  // mask, bias
                                  .Ret<In>()        // d_bias
                                  .Ret<In>());      // workspace

}  // namespace levattn::cpu
