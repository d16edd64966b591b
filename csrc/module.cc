// levattn._native: hands the FFI handlers to Python, and says how it was built.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <string>

#include "cpu/instruction_sets.h"
#include "ffi/target.h"
#ifdef LEVATTN_CUDNN
#include "cudnn/graphs.h"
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
#ifdef LEVATTN_CUDNN
  info["cudnn"] = true;
#endif
  info["ffi_version"] = py::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  info["jaxlib"] = LEVATTN_JAXLIB;
  return info;
}

std::vector<Target> targets(const std::string& platform) {
  if (platform == "cpu") return cpu::targets();
  std::vector<Target> found;
#ifdef LEVATTN_CUDA_TOOLKIT
  if (platform == "CUDA") found = cuda::targets();
#endif
#ifdef LEVATTN_CUDNN
  if (platform == "CUDA") found.push_back(cudnn::target());
#endif
  return found;
}

py::dict handlers(const std::string& platform) {
  using namespace py::literals;
  const auto capsule = [](XLA_FFI_Handler* f) { return py::capsule(reinterpret_cast<void*>(f)); };
  py::dict named;
  for (const Target& target : targets(platform)) {
    named[target.name] = capsule(target.handler);
    if (const auto [initialize, execute] = target.loader; initialize) {
      named[py::str("{}_loader").format(target.name)] =
          py::dict("initialize"_a = capsule(initialize), "execute"_a = capsule(execute));
    }
  }
  return named;
}

size_t workspace_bytes(const std::string& name, std::array<int, 7> sizes, bool packed,
                       bool deterministic, bool float_keys, int mask_heads) {
  const Demand demand{std::bit_cast<Shape>(sizes), packed, deterministic, float_keys, mask_heads};
  for (const char* platform : {"cpu", "CUDA"}) {
    for (const Target& target : targets(platform)) {
      if (name == target.name) return target.workspace_bytes(demand);
    }
  }
  throw py::key_error(name);
}

}  // namespace
}  // namespace levattn

PYBIND11_MODULE(_native, module) {
  using namespace levattn;
  using namespace py::literals;
  module.def("build_info", build_info);
  module.def("handlers", handlers, "The FFI targets for a platform, by name.");
  module.def("workspace_bytes", workspace_bytes, "target"_a, "shape"_a, "packed"_a = false,
             "deterministic"_a = false, "float_keys"_a = false, "mask_heads"_a = 0,
             "The fields are those of `Demand`, in call.h.");
#ifdef LEVATTN_CUDNN
  module.def(
      "prepare_cudnn",
      [](cudnn::SpecFields spec, int device) {
        return cudnn::prepare(std::bit_cast<cudnn::Spec>(spec), device);
      },
      py::call_guard<py::gil_scoped_release>());
#endif
  module.def("padded_length", padded_length);
  module.def("cpu_instruction_sets", cpu::instruction_sets,
             "The builds of the CPU kernel that this processor runs, fastest first.");
  module.def("use_cpu_instruction_set", cpu::use_instruction_set,
             "Overrides LEVATTN_CPU_KERNEL. The empty name means the fastest.");
}
