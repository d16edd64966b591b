// What Python needs of the GPU kernels: their handlers, and the workspaces that XLA must allocate.
#pragma once

#include <pybind11/pybind11.h>

#include "cuda/handlers.h"
#include "cuda/launch.h"

namespace levattn::cuda {

template <class Add>
void name_handlers(Add add) {
  add("levattn_plan", levattn_cuda_plan);
  add("levattn_forward_ampere", levattn_ampere_forward);
  add("levattn_backward_ampere", levattn_ampere_backward);
#ifdef LEVATTN_HOPPER
  add("levattn_forward_hopper", levattn_hopper_forward);
  add("levattn_backward_hopper", levattn_hopper_backward);
#endif
}

inline void define_functions(pybind11::module_& module) {
  const auto by_sizes = [](auto bytes) {
    return [bytes](int batch, int q_len, int kv_len, int heads, int kv_heads, int head_size,
                   int value_size, bool deterministic) {
      return bytes(Shape{batch, q_len, kv_len, heads, kv_heads, head_size, value_size},
                   deterministic);
    };
  };
  module.def("plan_workspace_bytes", plan_workspace_bytes);
  module.def("ampere_backward_workspace_bytes", by_sizes(ampere::backward_workspace_bytes));
#ifdef LEVATTN_HOPPER
  module.def("hopper_forward_workspace_bytes", [] { return hopper::kForwardWorkspaceBytes; });
  module.def("hopper_backward_workspace_bytes", by_sizes([](const Shape& shape, bool) {
               return hopper::backward_workspace_bytes(shape);
             }));
#endif
}

}  // namespace levattn::cuda
