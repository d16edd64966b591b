// Turns a call's arguments into the records of call.h, as far as all platforms share them.
//
// Under vmap an array has more leading axes, which all count as batch.
#pragma once

#include <utility>

#include "ffi/arguments.h"
#include "paged_call.h"

namespace levattn {

Dtype read_dtype(ffi::DataType type);

PlanArrays read_plan_arrays(Arguments& arguments);
PagedCall read_paged_call(Arguments& arguments);
Call read_unplanned_call(Arguments& arguments);
Call read_call(Arguments& arguments);
ForwardArrays read_forward_arrays(Arguments& arguments, const Call& call);

// The operands of backward, which are all that the sums of the scores' gradient need.
BackwardArrays read_saved_arrays(Arguments& arguments, Call& call);
// The same with the results.
BackwardArrays read_backward_arrays(Arguments& arguments, Call& call);
ScoreSums read_score_sums(Arguments& arguments, const Call& call);

// An array whose last three sizes are each 1 or those given. Empty if the call does not have it.
template <class T>
Dense<T> read_dense(Arguments& arguments, const char* name, ffi::DataType type, const Shape& shape,
                    int queries, int keys) {
  if (!arguments.has(name)) return {};
  int64_t elements = 1;
  const auto stride = [&](int index, int full) -> int64_t {
    const int size = arguments.axis(name, index);
    if (size != 1 && size != full) {
      reject("axis ", index, " of ", name, " must be 1 or ", full, ", got ", size);
    }
    const int64_t inner = std::exchange(elements, elements * size);
    return size == 1 ? 0 : inner;
  };
  Dense<T> dense;
  dense.key_stride = stride(-1, keys);
  dense.query_stride = stride(-2, queries);
  dense.head_stride = stride(-3, shape.heads);
  dense.entry_stride = elements;
  // Under vmap, a batch axis of 1 follows full ones.
  const int64_t entries = arguments.elements(name) / elements;
  if (entries == 0 || shape.batch % entries) {
    reject(name, " has a batch of ", entries, ", which does not divide ", shape.batch);
  }
  dense.examples_per_entry = shape.batch / entries;
  dense.data = arguments.data<T>(name, type, entries * elements);
  return dense;
}

}  // namespace levattn
