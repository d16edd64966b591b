// Chooses among the builds of the kernel at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernel.h"

namespace levattn::cpu {

// Those that this processor runs, fastest first.
std::vector<std::string> instruction_sets();

// Overrides LEVATTN_CPU_KERNEL for the calls that follow. The empty name means the fastest.
void use_instruction_set(const std::string& name);

// Throws std::invalid_argument if the one that was asked for does not run here.
const Kernel& chosen_kernel();

}  // namespace levattn::cpu
