#include "cpu/paged.h"

#include <cstring>
#include <utility>
#include <vector>

#include "cpu/instruction_sets.h"

namespace levattn::cpu {

size_t paged_workspace_bytes(const Demand& demand) { return demand.shape.q_len * sizeof(Span); }

void paged_attention(const PagedCall& paged, void* workspace, const Workers& workers) {
  const Kernel& kernel = chosen_kernel();
  auto* const spans = static_cast<Span*>(workspace);
  const int64_t token_bytes =
      int64_t{paged.heads} * paged.size * (paged.dtype == Dtype::kFloat32 ? 4 : 2);
  std::memset(paged.out, 0, paged.tokens * token_bytes);

  // A block's batch index stands for its sequence until it runs. Later rows have more keys.
  std::vector<Block> blocks;
  for (int index = 0; index < paged.used_sequences(); ++index) {
    const Sequence sequence = paged.sequence(index);
    for (int query = 0; query < sequence.tokens; ++query) {
      spans[sequence.first_token + query] = sequence.keys_of(query, paged.window);
    }
    for (int end = sequence.tokens * paged.group(); end > 0; end -= kMaxBlockRows) {
      const int rows = std::min(end, kMaxBlockRows);
      for (int head = 0; head < paged.kv_heads; ++head)
        blocks.push_back({index, head, end - rows, rows});
    }
  }
  workers.run(blocks.size(), [&](int64_t item) {
    Block block = blocks[item];
    Call call = paged.as_one_row();
    call.paged = &paged;
    call.sequence = std::exchange(block.batch, 0);
    const Sequence sequence = paged.sequence(call.sequence);
    const int64_t first = sequence.first_token;
    call.shape.q_len = sequence.tokens;
    call.shape.kv_len = sequence.length;
    call.q = static_cast<const char*>(paged.q) + first * token_bytes;
    call.plan.q_spans = spans + first;
    const ForwardArrays arrays{.sinks = paged.sinks,
                               .out = static_cast<char*>(paged.out) + first * token_bytes};
    kernel.forward(call, arrays, block);
  });
}

}  // namespace levattn::cpu
