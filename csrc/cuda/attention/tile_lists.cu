#include "cuda/attention/mask.cuh"
#include "cuda/attention/tile_lists.h"
#include "cuda/primitives/host.cuh"

namespace levattn::cuda {
namespace {

constexpr int kWarps = 4;

// The bits of all the cells that a tile touches.
__device__ int summarise(const Call& call, int batch, Span heads, Span queries, Span keys) {
  const Dense<const uint8_t>& cells = call.mask_cells;
  // Along an axis that broadcasts, one cell stands for all.
  const auto touched = [](Span positions, int length, int stride) {
    const Span all{positions.begin / kCellSize, ceil_div(min(positions.end, length), kCellSize)};
    return stride ? all : Span{0, 1};
  };
  const Span rows = touched(queries, call.shape.q_len, cells.query_stride);
  const Span columns = touched(keys, call.shape.kv_len, cells.key_stride);
  int bits = 0;
  for (int head = heads.begin; head < (cells.head_stride ? heads.end : heads.begin + 1); ++head) {
    for (int row = rows.begin; row < rows.end; ++row) {
      const uint8_t* line = cells.row(batch, head, row);
#pragma unroll 8
      for (int column = columns.begin; column < columns.end; ++column) bits |= line[column];
    }
  }
  return bits;
}

// A warp makes one list, and each lane looks at one tile at a time.
__global__ void __launch_bounds__(32 * kWarps)
    list_tiles(const __grid_constant__ Call call, const __grid_constant__ TileLists lists) {
  const int index = blockIdx.x * kWarps + warp_index(), head_set = index / lists.own_tiles;
  const int batch = head_set / lists.head_sets;
  if (batch >= call.shape.batch) return;
  const int head = head_set % lists.head_sets * lists.heads_per_list;
  const int first = index % lists.own_tiles * lists.own_size, size = lists.streamed_size;
  const Span heads{head, head + lists.heads_per_list}, own{first, first + lists.own_size};
  const int length = lists.owns_queries ? call.shape.q_len : call.shape.kv_len;
  const Span* spans = lists.owns_queries ? call.plan.q_spans : call.plan.kv_spans;
  const Hull hull = gather_spans(spans + int64_t{batch} * length, length, first, lists.own_size);

  int count = 0;
  for (int start = hull.begin / size; start < ceil_div(hull.end, size); start += 32) {
    const int tile = start + lane_index();
    const Span other{tile * size, (tile + 1) * size};
    const int bits = other.begin >= hull.end ? 0
                     : lists.owns_queries    ? summarise(call, batch, heads, own, other)
                                             : summarise(call, batch, heads, other, own);
    const uint32_t listed = __ballot_sync(kAllLanes, bits & kSomeVisible);
    if (bits & kSomeVisible) {
      const int place = count + __popc(listed & ((1u << lane_index()) - 1));
      lists.entries_of(index)[place] = TileEntry::of(tile, bits & kSomeHidden).bits;
    }
    count += __popc(listed);
  }
  if (lane_index() == 0) lists.counts[index] = count;
}

}  // namespace

void fill_tile_lists(const Call& call, const TileLists& lists, Stream stream) {
  if (!call.mask.data) return;
  const int count = call.shape.batch * lists.head_sets * lists.own_tiles;
  stream.launch(list_tiles, {ceil_div(count, kWarps), 32 * kWarps}, call, lists);
}

}  // namespace levattn::cuda
