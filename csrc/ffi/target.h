// What Python is told of an FFI target.
#pragma once

#include <cstddef>
#include <vector>

#include "call.h"
#include "xla/ffi/api/c_api.h"

namespace levattn {

struct Target {
  const char* name;  // levattn_FAMILY_STEP
  XLA_FFI_Handler* handler;
  size_t (*workspace_bytes)(const Demand&);
};

inline size_t no_workspace(const Demand&) { return 0; }

namespace cpu {
std::vector<Target> targets();
}
namespace cuda {
std::vector<Target> targets();
}

}  // namespace levattn
