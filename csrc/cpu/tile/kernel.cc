// Compiled once for each instruction set, under the name LEVATTN_KERNEL.
#include "cpu/kernel.h"

#include "cpu/tile/backward.h"
#include "cpu/tile/forward.h"

namespace levattn::cpu {
namespace {

void narrow(const float* sums, Dtype dtype, void* array, int64_t offset, int count) {
  write_row(sums + offset, 1, dtype, array, offset, count);
}

}  // namespace

extern const Kernel LEVATTN_KERNEL;
const Kernel LEVATTN_KERNEL = {forward_block, backward_block, score_sums_block, narrow};

}  // namespace levattn::cpu
