// The launchers of GatedAttention's kernels.
#pragma once

#include "core/gpu.h"
#include "core/tensor.h"

namespace thor_trt::gated_attention {

constexpr int kWidth = 256;  // Of a head.
constexpr int kRotaryPairs = 32;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kStepKeys = 32;
constexpr int kMaxDecodeGroup = 16;   // The rows of one tile.
constexpr int kMaxDecodeTokens = 8;   // Of a sequence: one, and the drafts that follow it.
constexpr int kBlockRows = 64;        // In prefill, each a head of a token.
constexpr int kFewestSplitSteps = 4;  // In prefill, where a split's results are a block of rows.
constexpr int kTunedBlockRows = 128;  // In the sm90 and sm110 tactics.
constexpr int kSm110Cluster = 2;

// The contract's tensors; uint16_t is BF16. The caches are the outputs.
struct Layer {
  int32_t batch, pool, tokens, heads, key_heads, capacity;
  float epsilon;
  // Each pair's angle for one position, in 2^-64 of a turn: products wrap with no loss.
  uint64_t turns[kRotaryPairs];
  const uint16_t* x;
  const float *query_gain, *key_gain;
  const int32_t *lengths, *positions, *slots;  // Without slots, row b has cache b.
  uint16_t *keys, *values, *y;

  constexpr int32_t group() const { return heads / key_heads; }
  constexpr int32_t x_columns() const { return 2 * (heads + key_heads) * kWidth; }
  constexpr int32_t row_blocks(int32_t block_rows) const {
    return ceil_div(tokens * group(), block_rows) * key_heads;
  }
};

// One head's attention over a part of the context, before it is divided by `total`. It starts on a
// sector, or L2 would have to fetch those that a store fills in part.
struct alignas(32) Partial {
  float sums[kWidth];
  float peak, total;  // At or near the largest score, in base 2; and the sum of 2^(score - peak).
};

struct Splits {
  int32_t count;
  Partial* partials;  // [batch, tokens, heads, count]
};

// Copies the tokens that `from` already holds. Only without slots.
void copy_cache(const Layer& layer, const uint16_t* from, uint16_t* to, const Gpu& gpu,
                Stream stream);

// Prefill appends, attends with one of three kernels, and merges. A sequence that uses only one
// split has no partials, and nothing to merge.
void append_to_caches(const Layer& layer, const Gpu& gpu, Stream stream);
void attend_in_rows(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream);
void attend_in_rows_sm90(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream);
void attend_in_rows_sm110(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream);
void merge_rows(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream);

// Decode is these two, for a few tokens of each sequence. The first also appends them.
void attend_in_splits(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream);
void merge_splits(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream);

}  // namespace thor_trt::gated_attention
