// levattn._native: hands the FFI handlers to Python, and says how it was built.
#include <pybind11/pybind11.h>

#include <string>

#include "cpu/bindings.h"
#include "cpu/handlers.h"
#include "xla/ffi/api/c_api.h"

#ifdef LEVATTN_CUDA_TOOLKIT
#include "cuda/handlers.h"
#include "cuda/launch.h"
#endif

namespace py = pybind11;

namespace levattn {
namespace {

py::dict build_info() {
  py::dict info;
#ifdef LEVATTN_CUDA_TOOLKIT
  info["cuda"] = true;
  info["toolkit"] = LEVATTN_CUDA_TOOLKIT;
  info["architectures"] = py::str(LEVATTN_CUDA_ARCHITECTURES).attr("split")(",");
#else
  info["cuda"] = false;
  info["toolkit"] = "";
  info["architectures"] = py::list();
#endif
  info["ffi_version"] = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  info["jaxlib"] = LEVATTN_JAXLIB;
  return info;
}

py::capsule capsule(XLA_FFI_Handler* handler) {
  return py::capsule(reinterpret_cast<void*>(handler));
}

py::dict handlers(const std::string& platform) {
  py::dict named;
  if (platform == "cpu") {
    named["levattn_plan"] = capsule(levattn_cpu_plan);
    named["levattn_forward"] = capsule(levattn_cpu_forward);
    named["levattn_backward"] = capsule(levattn_cpu_backward);
    named["levattn_bias_gradient"] = capsule(levattn_cpu_bias_gradient);
  }
#ifdef LEVATTN_CUDA_TOOLKIT
  if (platform == "CUDA") {
    named["levattn_plan"] = capsule(levattn_cuda_plan);
    named["levattn_forward"] = capsule(levattn_cuda_forward);
    named["levattn_backward"] = capsule(levattn_cuda_backward);
  }
#endif
  return named;
}

#ifdef LEVATTN_CUDA_TOOLKIT
// XLA allocates the workspaces, so their sizes are needed at trace time.
void define_cuda_sizes(py::module_& module) {
  module.def("plan_workspace_bytes", cuda::plan_workspace_bytes);
  module.def("forward_workspace_bytes", [] { return cuda::hopper::kForwardWorkspaceBytes; });
  module.def("backward_workspace_bytes", [](int batch, int q_len, int kv_len, int heads,
                                            int kv_heads, int head_size, int value_size) {
    return cuda::hopper::backward_workspace_bytes(
        {batch, q_len, kv_len, heads, kv_heads, head_size, value_size});
  });
}
#endif

}  // namespace
}  // namespace levattn

PYBIND11_MODULE(_native, module) {
  module.def("build_info", levattn::build_info);
  module.def("handlers", levattn::handlers, "The FFI targets for a platform, by name.");
  module.def("padded_length", levattn::padded_length);
  levattn::cpu::define_functions(module);
#ifdef LEVATTN_CUDA_TOOLKIT
  levattn::define_cuda_sizes(module);
#endif
}
