// The one binding: makes an FFI handler of a function `run(Arguments&, context)`.
#pragma once

#include <string>

#include "ffi/arguments.h"

namespace levattn {

template <ffi::ExecutionStage kStage, class Context, auto kRun, ffi::Traits... kTraits>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  const auto run = [](auto context, ffi::Dictionary attributes, ffi::RemainingArgs operands,
                      ffi::RemainingRets results) {
    try {  // no exception may cross into XLA
      Arguments arguments(attributes, operands, results);
      kRun(arguments, context);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(std::string("levattn: ") + error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("levattn: ") + error.what());
    }
  };
  static auto* const bound = ffi::Ffi::Bind<kStage>()
                                 .template Ctx<Context>()
                                 .Attrs()
                                 .RemainingArgs()
                                 .RemainingRets()
                                 .To(run, {kTraits...})
                                 .release();
  return bound->Call(frame);
}

}  // namespace levattn
