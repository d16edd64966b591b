// The FFI handlers of the CUDA kernels.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler levattn_cuda_plan, levattn_cuda_forward, levattn_cuda_backward;
