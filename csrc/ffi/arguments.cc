#include "ffi/arguments.h"

#include <algorithm>
#include <functional>
#include <numeric>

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
    const ffi::AnyBuffer buffer = i < operands.size()
                                      ? *operands.get<ffi::AnyBuffer>(i)
                                      : **results.get<ffi::AnyBuffer>(i - operands.size());
    const auto sizes = buffer.dimensions();
    arrays_.push_back(
        {name, buffer.element_type(), {sizes.begin(), sizes.size()}, buffer.untyped_data()});
  }
}

bool Arguments::has(std::string_view name) const {
  return std::any_of(arrays_.begin(), arrays_.end(), [&](auto& x) { return x.name == name; });
}

ffi::DataType Arguments::type(std::string_view name) { return find(name).type; }

int64_t Arguments::elements(std::string_view name) {
  const auto sizes = find(name).sizes;
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies{});
}

int Arguments::axis(std::string_view name, int index) {
  const auto sizes = find(name).sizes;
  const int rank = sizes.size();
  if (rank + index < 0) reject(name, " needs at least ", -index, " axes, got ", rank);
  const int64_t size = sizes[rank + index];
  // Positions are added to each other in int32.
  if (size < 1 || size >= 1 << 30) reject(name, " has an axis of ", size, ", outside 1 to 2^30");
  return static_cast<int>(size);
}

void Arguments::expand_stand_ins(void* address) {
  for (Named& array : arrays_) {
    if (array.read) continue;
    if (array.sizes.empty() || array.sizes[0] != 0) reject(array.name, " is no empty stand-in");
    array.sizes = array.sizes.subspan(1);
    array.data = address;
  }
}

void* Arguments::finish(size_t workspace_bytes) {
  Named& workspace = find("workspace");
  workspace.read = true;
  for (const Named& array : arrays_) {
    if (!array.read) reject("this target does not take ", array.name);
  }
  const size_t bytes = elements("workspace") * ffi::ByteWidth(workspace.type);
  if (bytes < workspace_bytes) {
    reject("the workspace must have ", workspace_bytes, " bytes, got ", bytes);
  }
  return workspace.data;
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
  return array.data;
}

}  // namespace levattn
