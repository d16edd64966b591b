// levattn._native: hands the FFI handlers to Python, and says how it was built.
#include <pybind11/pybind11.h>

#include <string>

#include "cpu/bindings.h"
#include "cpu/handlers.h"
#include "xla/ffi/api/c_api.h"

#ifdef LEVATTN_CUDA_TOOLKIT
#include "cuda/bindings.h"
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
    cuda::name_handlers([&](const char* name, auto handler) { named[name] = capsule(handler); });
  }
#endif
  return named;
}

}  // namespace
}  // namespace levattn

PYBIND11_MODULE(_native, module) {
  module.def("build_info", levattn::build_info);
  module.def("handlers", levattn::handlers, "The FFI targets for a platform, by name.");
  module.def("padded_length", levattn::padded_length);
  levattn::cpu::define_functions(module);
#ifdef LEVATTN_CUDA_TOOLKIT
  levattn::cuda::define_functions(module);
#endif
}
