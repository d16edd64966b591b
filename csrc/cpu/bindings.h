// The CPU kernel's part of levattn._native.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/instruction_sets.h"
#include "cpu/passes.h"

namespace levattn::cpu {

inline void define_functions(pybind11::module_& module) {
  module.def(
      "cpu_instruction_sets",
      [] {
        pybind11::list names;
        for (const std::string& name : instruction_sets()) names.append(name);
        return names;
      },
      "The builds of the CPU kernel that this processor runs, fastest first.");
  module.def("use_cpu_instruction_set", use_instruction_set,
             "Overrides LEVATTN_CPU_KERNEL. The empty name means the fastest.");
  module.def("cpu_backward_workspace_bytes", [](int batch, int q_len, int kv_len, int heads,
                                                int kv_heads, int head_size, int value_size,
                                                bool float32) {
    return backward_workspace_bytes({batch, q_len, kv_len, heads, kv_heads, head_size, value_size},
                                    float32 ? Dtype::kFloat32 : Dtype::kBfloat16);
  });
}

}  // namespace levattn::cpu
