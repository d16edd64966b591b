// The FFI handlers of the CUDA kernels.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler levattn_cuda_plan, levattn_ampere_forward, levattn_ampere_backward,
    levattn_hopper_forward, levattn_hopper_backward;
