#include "ffi/arguments.h"

#include <algorithm>

namespace levattn {

Arguments::Arguments(ffi::Dictionary attributes, ffi::RemainingArgs operands,
                     ffi::RemainingRets results)
    : attributes_(attributes) {
  std::string_view names = attribute<std::string_view>("arrays");
  const size_t count = std::count(names.begin(), names.end(), ' ') + 1;
  if (count != operands.size() + results.size()) {
    reject("the call names ", count, " arrays, and has ", operands.size() + results.size());
  }
  for (size_t i = 0; i < count; ++i) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    arrays_.push_back({name,
                       i < operands.size() ? *operands.get<ffi::AnyBuffer>(i)
                                           : **results.get<ffi::AnyBuffer>(i - operands.size()),
                       false});
  }
}

bool Arguments::has(std::string_view name) const {
  return std::any_of(arrays_.begin(), arrays_.end(), [&](auto& x) { return x.name == name; });
}

ffi::DataType Arguments::type(std::string_view name) { return find(name).buffer.element_type(); }

int64_t Arguments::elements(std::string_view name) { return find(name).buffer.element_count(); }

int Arguments::axis(std::string_view name, int index) {
  const auto sizes = find(name).buffer.dimensions();
  const int rank = sizes.size();
  if (rank + index < 0) reject(name, " needs at least ", -index, " axes, got ", rank);
  const int64_t size = sizes[rank + index];
  // Positions are added to each other in int32.
  if (size < 1 || size >= 1 << 30) reject(name, " has an axis of ", size, ", outside 1 to 2^30");
  return static_cast<int>(size);
}

void* Arguments::finish(size_t workspace_bytes) {
  Named& workspace = find("workspace");
  workspace.read = true;
  for (const Named& array : arrays_) {
    if (!array.read) reject("this target does not take ", array.name);
  }
  if (workspace.buffer.size_bytes() < workspace_bytes) {
    reject("the workspace must have ", workspace_bytes, " bytes, got ",
           workspace.buffer.size_bytes());
  }
  return workspace.buffer.untyped_data();
}

Arguments::Named& Arguments::find(std::string_view name) {
  for (Named& array : arrays_) {
    if (array.name == name) return array;
  }
  reject("the array ", name, " is missing");
}

void* Arguments::checked_data(std::string_view name, ffi::DataType expected, int64_t count) {
  if (type(name) != expected) reject(name, " must be ", expected, ", got ", type(name));
  if (elements(name) != count)
    reject(name, " must have ", count, " elements, got ", elements(name));
  Named& array = find(name);
  array.read = true;
  return array.buffer.untyped_data();
}

}  // namespace levattn
