// Narrows the queries' spans to their documents. The CPU kernel needs no spans for the keys.
#pragma once

#include "call.h"

namespace levattn::cpu {

// For one batch row.
void plan(const PlanArrays& arrays, int64_t batch);

}  // namespace levattn::cpu
