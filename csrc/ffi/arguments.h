// Turns XLA's buffers into the records of call.h, and throws std::invalid_argument if they do not
// fit together.
//
// Under vmap a buffer has more leading axes, which all count as batch. An absent array is a buffer
// with no elements.
#pragma once

#include <stdexcept>
#include <utility>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace levattn {

namespace ffi = xla::ffi;

// The operands that both passes start with, in the order of `levattn.backends.flash`.
struct CallBuffers {
  ffi::AnyBuffer q, k, v, q_spans, kv_spans, scattered, q_ids, kv_ids, dropout_seeds;
};

struct CallAttributes {
  float scale, soft_cap, dropout_gain;
  uint32_t dropout_threshold;
};

// Adds these two to a handler's binding.
template <class Binding>
auto bind_call(Binding binding) {
  return std::move(binding)
      .template Attr<CallAttributes>("call")
      .template Arg<ffi::AnyBuffer>()   // q
      .template Arg<ffi::AnyBuffer>()   // k
      .template Arg<ffi::AnyBuffer>()   // v
      .template Arg<ffi::AnyBuffer>()   // q_spans
      .template Arg<ffi::AnyBuffer>()   // kv_spans
      .template Arg<ffi::AnyBuffer>()   // scattered
      .template Arg<ffi::AnyBuffer>()   // q_ids
      .template Arg<ffi::AnyBuffer>()   // kv_ids
      .template Arg<ffi::AnyBuffer>();  // dropout_seeds
}

Call read_call(const CallBuffers& buffers, const CallAttributes& attributes);

// The size of an axis, counted from the last one as -1.
int axis(const ffi::AnyBuffer& buffer, const char* name, int index);

// The data of a buffer that must have this type and this many elements.
void* checked_data(const ffi::AnyBuffer& buffer, const char* name, ffi::DataType type,
                   int64_t elements);

template <class T>
T* data(const ffi::AnyBuffer& buffer, const char* name, ffi::DataType type, int64_t elements) {
  return static_cast<T*>(checked_data(buffer, name, type, elements));
}

template <class T>
T* optional_data(const ffi::AnyBuffer& buffer, const char* name, ffi::DataType type,
                 int64_t elements) {
  return buffer.element_count() ? data<T>(buffer, name, type, elements) : nullptr;
}

void* workspace_data(const ffi::AnyBuffer& buffer, size_t bytes);

ForwardArrays read_forward_arrays(const Call& call, const ffi::AnyBuffer& sinks,
                                  const ffi::AnyBuffer& out, const ffi::AnyBuffer& lse);

struct BackwardBuffers {
  ffi::AnyBuffer out, d_out, lse, dq, dk, dv, stats;
};

BackwardArrays read_backward_arrays(const Call& call, const BackwardBuffers& buffers);

// No exception may cross into XLA.
template <class Body>
ffi::Error reporting_errors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("levattn: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("levattn: ") + error.what());
  }
}

}  // namespace levattn

// As an attribute dictionary, so that a handler takes them as one argument.
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(levattn::CallAttributes, StructMember<float>("scale"),
                                      StructMember<float>("soft_cap"),
                                      StructMember<float>("dropout_gain"),
                                      StructMember<uint32_t>("dropout_threshold"));
