// What Python is told of an FFI target.
#pragma once

#include <cstddef>
#include <vector>

#include "call.h"
#include "xla/ffi/api/c_api.h"

namespace levattn {

// A second target, which loads the first one's kernels before any of the program runs. It takes an
// empty stand-in for each array, and gives a ticket that the first one takes, so that XLA keeps it.
// The first cannot have an initialize stage itself: XLA fuses it with slices of its arrays, and
// then looks those up in the wrong table during that stage.
struct Loader {
  XLA_FFI_Handler *initialize, *execute;
};

struct Target {
  const char* name;  // levattn_FAMILY_STEP
  XLA_FFI_Handler* handler;
  size_t (*workspace_bytes)(const Demand&);
  Loader loader{};  // only on a GPU; it is called levattn_FAMILY_STEP_loader
};

inline size_t no_workspace(const Demand&) { return 0; }

namespace cpu {
std::vector<Target> targets();
}
namespace cuda {
std::vector<Target> targets();
}
namespace cudnn {
Target target();
}

}  // namespace levattn
