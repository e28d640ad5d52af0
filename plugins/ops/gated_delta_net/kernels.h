// The launchers of GatedDeltaNet's kernels.
#pragma once

#include "core/gpu.h"
#include "core/tensor.h"

namespace thor_trt::gated_delta_net {

constexpr int kWidth = 128;  // Of a head.
constexpr int kTaps = 4;
constexpr int kHistory = kTaps - 1;
constexpr int kChunkTokens = 64;
constexpr int kMaxDrafts = 7;

// The contract's tensors; uint16_t is BF16. A next state may be the same buffer as its state,
// and with `slots` it must be.
struct Layer {
  int32_t batch, pool, tokens, key_heads, value_heads, max_drafts;
  int64_t x_columns, gates_columns;
  float epsilon;
  const uint16_t *x, *gates, *conv_weight, *conv_state;  // `gates` points at the first b.
  const float *a_log, *dt_bias, *norm_gain, *state;
  const int32_t *lengths, *positions, *slots;  // Without slots, row b has state b.
  uint16_t *y, *next_conv_state;
  float* next_state;
  float* records;  // Updated in place. Null without `max_drafts`.

  constexpr int32_t group() const { return value_heads / key_heads; }
  constexpr int32_t conv_width() const { return (2 * key_heads + value_heads) * kWidth; }
  constexpr int32_t conv_rows() const { return kHistory + max_drafts; }
  constexpr int32_t record_rows() const { return 1 + 2 * max_drafts; }
  constexpr int32_t chunks() const { return ceil_div(tokens, kChunkTokens); }
};

// One chunk of one key head, in FP16, after the convolution and the L2 norm.
struct KeyChunk {
  uint16_t q[kChunkTokens][kWidth];
  uint16_t k[kChunkTokens][kWidth];
};

// A lower triangular 64x64 matrix: ten FP16 tiles, row by row, each as the scan's warps want it.
struct Triangle {
  uint32_t tiles[10][32][4];
};

// One chunk of one value head. With G the running sum of g in the chunk, and
// D[i, j] = exp(G[i] - G[j]) for i >= j:
struct Mixing {
  Triangle solve;                  // D * inverse(diag(1 / beta) + strictly lower part of K K^T)
  Triangle scores;                 // D * Q K^T
  float from_start[kChunkTokens];  // exp(G)
  float to_end[kChunkTokens];      // exp(G[last] - G)
};

// Each is [batch, heads, chunks].
struct Chunks {
  KeyChunk* keys;
  Mixing* mixings;
};

// The whole op, for one token of each sequence and up to `max_drafts` more.
void decode(const Layer& layer, const Gpu& gpu, Stream stream);

// Moves the accepted drafts from the records into the states, as the next three need them.
void settle_drafts(const Layer& layer, const Gpu& gpu, Stream stream);

// The whole op for any number of tokens is these three in turn. The scan leaves the rule's output
// in `y`, where `finish` norms and gates it; `finish` also advances the convolution's state.
void prepare_chunks(const Layer& layer, const Chunks& chunks, const Gpu& gpu, Stream stream);
void scan_chunks(const Layer& layer, const Chunks& chunks, const Gpu& gpu, Stream stream);
void finish(const Layer& layer, Stream stream);

}  // namespace thor_trt::gated_delta_net
