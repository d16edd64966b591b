// The arrays and attributes of an FFI call, by name. Whatever does not fit throws
// std::invalid_argument.
//
// Every target has the same signature. Its attribute "arrays" names its operands and then its
// results, so an array that a call does not need is simply left out.
#pragma once

#include <span>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace levattn {

namespace ffi = xla::ffi;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

class Arguments {
 public:
  Arguments(ffi::Dictionary attributes, ffi::RemainingArgs operands, ffi::RemainingRets results);

  bool has(std::string_view name) const;
  ffi::DataType type(std::string_view name);
  int64_t elements(std::string_view name);
  // The size of an axis, counted from the last one as -1.
  int axis(std::string_view name, int index);

  // The data of an array that must have this type and this many elements.
  template <class T = void>
  T* data(std::string_view name, ffi::DataType type, int64_t elements) {
    return static_cast<T*>(checked_data(name, type, elements));
  }
  template <class T = void>
  T* optional(std::string_view name, ffi::DataType type, int64_t elements) {
    return has(name) ? data<T>(name, type, elements) : nullptr;
  }

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (!value.has_value()) reject("the attribute ", name, " is missing or of the wrong type");
    return *value;
  }

  // Takes each unread array, whose first axis is empty, for one without that axis at `address`.
  void expand_stand_ins(void* address);

  // Returns the workspace. It refuses any array that has not been read, which would otherwise be
  // ignored without a word.
  void* finish(size_t workspace_bytes);

 private:
  struct Named {
    std::string_view name;
    ffi::DataType type;
    std::span<const int64_t> sizes;
    void* data;
    bool read = false;
  };

  Named& find(std::string_view name);
  void* checked_data(std::string_view name, ffi::DataType type, int64_t elements);

  ffi::Dictionary attributes_;
  std::vector<Named> arrays_;
};

}  // namespace levattn
