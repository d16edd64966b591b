#include "cpu/instruction_sets.h"

#include <cstdlib>
#include <mutex>
#include <stdexcept>

namespace levattn::cpu {

// Each is tile/kernel.cc, compiled with the flags in kernels.cmake.
extern const Kernel kernel_avx512, kernel_avx2, kernel_portable;

namespace {

struct Build {
  std::string name;
  const Kernel* kernel;
};

std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
#ifdef LEVATTN_CPU_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      builds.push_back({"avx512", &kernel_avx512});
    }
    builds.push_back({"avx2", &kernel_avx2});
  }
#endif
  builds.push_back({"portable", &kernel_portable});
  return builds;
}

const Kernel& find_kernel(const std::string& name, const std::string& setting) {
  std::string valid;
  for (const Build& build : runnable_builds()) {
    if (name.empty() || name == build.name) return *build.kernel;
    valid += (valid.empty() ? "" : ", ") + build.name;
  }
  throw std::invalid_argument(setting + " is '" + name +
                              "', which this processor does not run. Fix: choose one of " + valid);
}

std::mutex choice_mutex;
const Kernel* choice = nullptr;

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) names.push_back(build.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  const std::lock_guard lock(choice_mutex);
  choice = &find_kernel(name, "the instruction set");
}

const Kernel& chosen_kernel() {
  const std::lock_guard lock(choice_mutex);
  if (!choice) {
    const char* name = std::getenv("LEVATTN_CPU_KERNEL");
    choice = &find_kernel(name ? name : "", "LEVATTN_CPU_KERNEL");
  }
  return *choice;
}

}  // namespace levattn::cpu
