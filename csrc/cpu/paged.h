// Paged attention: the forward kernel, run on each sequence with its keys read through the table.
#pragma once

#include <cstddef>

#include "cpu/workers.h"
#include "paged_call.h"

namespace levattn::cpu {

size_t paged_workspace_bytes(const Demand& demand);
void paged_attention(const PagedCall& call, void* workspace, const Workers& workers);

}  // namespace levattn::cpu
