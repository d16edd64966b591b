// How the decoding kernel divides its work.
//
// A sequence's rows are its queries times the heads of a group, and 16 of them are a tile. A unit
// of work is one tile against one chunk of keys. The units of all sequences are laid end to end and
// cut into equal slices, and each key head has one warp for each slice. So every SM reads as much
// as any other, whatever the lengths. A tile that a cut runs through has a partial result from each
// of its slices, and a second kernel merges those in a fixed order.
#pragma once

#include "cuda/attention/logits.cuh"
#include "cuda/paged/sequences.cuh"
#include "cuda/primitives/stream.h"

namespace levattn::cuda::paged {

// The tile that opens in a slice and goes on past its end.
struct alignas(16) Split {
  int first_token;  // of its sequence
  int first_row, rows;
  int followers;  // the slices after this one that hold some of it, or 0 if there is no such tile
};

// What the decoding kernel leaves for the kernel after it.
struct alignas(16) Summary {
  Span used_tokens;
  int left_out;  // whether any sequence has more rows than it takes
  int queue;     // 0, for that kernel's work
};

struct Params {
  PagedCall call;
  LogitScale scale;
  int most_rows, slices;
  Summary* summary;
  Split* splits;  // [slices]
  // [slices, kv_heads, 2, 16]: a tile that goes on from the slice before, and the Split.
  float* lse;
  float* partials;  // the same by [size]

  LEVATTN_INLINE int partial_row(int slice, int kv_head, bool opens, int row) const {
    return ((slice * call.kv_heads + kv_head) * 2 + opens) * kWarpRows + row;
  }
};

// Starts the decoding kernel, for the sequences that have at most `most_rows` rows. A kernel that
// calls `merge` with the result must follow.
Params start_decoding(const PagedCall& call, int most_rows, void* workspace, Stream stream);
void start_merging(const Params& params, Stream stream);

// With fewer rows a prefill kernel's tile is mostly padding, and decoding spreads the keys over all
// SMs.
inline constexpr int kMostDecodedRows = 64;

// A place among the units. All tiles of a sequence have as many chunks, counted back from each
// tile's last key. So no chunk reaches past the sequence, and a unit's place has a closed form.
template <int kKeys>
struct Unit {
  int index;
  Sequence sequence;
  int rows, tiles, chunks;
  int tile = 0, chunk = 0;
  Span keys;  // that the tile sees

  LEVATTN_INLINE Unit(const Params& p, Sequence of) : sequence(of) {
    rows = sequence.tokens * p.call.group();
    tiles = rows <= p.most_rows ? ceil_div(rows, kWarpRows) : 0;
    const int widest = p.call.window + min(sequence.tokens, kWarpRows) - 1;
    chunks = max(ceil_div(min(sequence.length, widest), kKeys), 1);
  }

  static LEVATTN_INLINE auto counter(const Params& p) {
    return [&p](Sequence sequence) {
      const Unit first(p, sequence);
      return int64_t{first.tiles} * first.chunks;
    };
  }

  // A whole warp runs this, for a unit that exists.
  static LEVATTN_INLINE Unit at(const Params& p, int64_t number) {
    const Found found = find_unit(p.call, number, counter(p));
    Unit unit(p, p.call.sequence(found.index));
    unit.index = found.index;
    unit.tile = (number - found.before) / unit.chunks;
    unit.chunk = (number - found.before) % unit.chunks;
    unit.find_keys(p);
    return unit;
  }

  // There must be a next one.
  LEVATTN_INLINE void advance(const Params& p) {
    if (++chunk < chunks) return;
    chunk = 0;
    for (++tile; tile >= tiles;) {
      const int next = index + 1;
      *this = Unit(p, p.call.sequence(next));
      index = next;
    }
    find_keys(p);
  }

  LEVATTN_INLINE int first_row() const { return tile * kWarpRows; }
  LEVATTN_INLINE int first_key() const { return keys.end - (chunks - chunk) * kKeys; }
  LEVATTN_INLINE bool sees_nothing() const { return first_key() + kKeys <= keys.begin; }

 private:
  LEVATTN_INLINE void find_keys(const Params& p) {
    const int last_row = min(first_row() + kWarpRows, rows) - 1, group = p.call.group();
    keys = {sequence.keys_of(first_row() / group, p.call.window).begin,
            sequence.keys_of(last_row / group, p.call.window).end};
  }
};

}  // namespace levattn::cuda::paged
