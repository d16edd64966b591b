// Turns a band and segment ids into spans, one example at a time.
#pragma once

#include "call.h"

namespace levattn::cpu {

// The queries or the keys of an example.
struct PlanSide {
  int length;
  const int* ids;  // or null
  Span* spans;
};

// Query i may see key j when low <= j - i <= high. Returns whether some id has more than one run.
bool plan(int low, int high, const PlanSide& queries, const PlanSide& keys);

}  // namespace levattn::cpu
