// The FFI handlers of the CPU kernel.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler levattn_cpu_plan, levattn_cpu_forward, levattn_cpu_backward,
    levattn_cpu_bias_gradient;
