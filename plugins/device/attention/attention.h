// Block-sparse attention with heads of 128: the passes that pack its operands, and its cores.
#pragma once

#include "core/gpu.h"
#include "device/attention/vsa_grid.h"
#include "device/base/matrix.h"

namespace thor_trt {

constexpr int kHeadWidth = 128;
constexpr int kMaxHeads = 64;
constexpr int kQuerySpan = 256;  // The most that a core takes at once: one or two query blocks.
constexpr int kKeyBlock = 128;
constexpr int kKeysPerScale = 16, kScalesPerKeyBlock = kKeyBlock / kKeysPerScale;  // In INT8.
constexpr int kMaxKeyBlocks = 2048;
constexpr int kKeySamples = 128;
constexpr int kKeySampleParts = 8;

// Q, K or V where the caller has it: [batch, tokens, heads, 128], in BF16 unless it is said.
struct HeadRows {
  const uint8_t* data = nullptr;
  int32_t tokens = 0;
  int64_t batch_bytes = 0, row_bytes = 0, head_bytes = 2 * kHeadWidth, channel_bytes = 2;

  // Whether eight channels can be read at once. Only the strided ops take rows where they cannot.
  bool has_vectors() const {
    const int64_t all = reinterpret_cast<intptr_t>(data) | batch_bytes | row_bytes | head_bytes;
    return channel_bytes == 2 && all % kTensorAlignment == 0;
  }
};

// Q, K or V as the cores read it: [batch, heads, padded tokens / 64] tiles (attention_tiles.cuh).
struct HeadTiles {
  uint8_t* data = nullptr;
  int32_t padded_tokens = 0;
  // Not in BF16: [batch, heads, n]. Q has one for each padded token, K eight for each key block
  // (see key_with_scale), and V one. In VSA, K has one for each padded tile, and V one in all.
  float* scales = nullptr;
};

struct HeadLayout {
  Format format = Format::kBf16;  // Or E4M3, for V and the weights; Q and K are then INT8.
  int32_t batch = 0, heads = 0;

  constexpr int64_t elements(int64_t tokens) const { return tokens * batch * heads * kHeadWidth; }
  constexpr int64_t bytes(int64_t tokens) const {
    return elements(tokens) * element_bits(format) / 8;
  }
};

// Fills [tokens, 64] pairs of cosine and sine.
struct RopeTable {
  TokenGrid grid;
  float theta = 0;
  float* data = nullptr;
};

void fill_rope_table(const RopeTable& table, Stream stream);

// RMS norm across heads, RoPE, K smoothing and rounding.
struct PackQueriesAndKeys {
  struct Side {
    HeadRows rows;
    const uint8_t* gain = nullptr;  // BF16 [heads * 128].
    HeadTiles tiles;
    // Optional: each slice's sum, as [batch, heads, 32, padded tokens / 128, slices, 4]. They are
    // of the tiles' channels, which in INT8 are mixed.
    float* sums = nullptr;
  } query, key;
  HeadLayout layout;
  int32_t slices = 1;  // Thread blocks that share each 128 tokens: 1, 2, 4 or 8.
  float epsilon = 0;
  const float* rope = nullptr;   // Optional.
  float* key_samples = nullptr;  // Scratch: [batch, kKeySampleParts, heads * 128].
  // Optional, and not with BF16 tiles: the query's rows are E4M3, with these scales [batch,
  // tokens].
  const float* query_row_scales = nullptr;
};

void pack_queries_and_keys(const PackQueriesAndKeys& args, Stream stream);

// Q or K as it is, in BF16.
void pack_tokens(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles,
                 Stream stream);

enum class ValueScales { kFindForEachBlock, kGivenForEachHead };
void pack_values(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles,
                 ValueScales scales, Stream stream);

// Which key blocks each query block attends to.
struct BlockChoice {
  const int32_t* kept = nullptr;  // On the device. Null, 0 or less: all.
  int32_t* blocks = nullptr;      // [batch, heads, query blocks, key blocks], ascending, then -1.
  int32_t queries = kQuerySpan;   // In a query block: a span, or half of one. VSA ignores it.
};

void select_blocks(const PackQueriesAndKeys& packed, const BlockChoice& choice, Stream stream);

// Attention's result as the next GEMM's operand. A core sees one head at a time and not a row's
// maximum, so it gives each head of a row a global scale of its own, a power of two.
// `join_head_scales` then takes the largest for the row, which only changes the exponents of the
// block scales.
struct Nvfp4Result {
  Matrix matrix;                 // [batch * tokens, heads * 128].
  const float* bound = nullptr;  // Optional: it sets all global scales, and larger values saturate.
  float* head_scales = nullptr;  // Scratch: [heads, rows].
  float* row_scales = nullptr;
};

void join_head_scales(const Nvfp4Result& result, Stream stream);

struct Attention {
  HeadLayout layout;
  int32_t queries = 0, keys = 0;
  HeadTiles q, k, v;
  BlockChoice choice;      // Without blocks it is dense.
  uint8_t* out = nullptr;  // BF16 [batch, tokens, heads * 128].

  // With a grid it is VSA: queries and keys count slots, a block is a tile, and `out` is untiled.
  TokenGrid grid;
  const uint8_t* gate = nullptr;    // Optional: BF16 [batch, heads, slots, 128], which weighs
  const uint8_t* coarse = nullptr;  // BF16 [batch, tiles, heads * 128].

  Nvfp4Result nvfp4;  // Written if there is no `out`. Only from E4M3, and not in VSA or on sm90.
};

using AttentionCore = void (*)(const Attention&, const Gpu&, Stream);
void attend_portable(const Attention& attention, const Gpu& gpu, Stream stream);
void attend_sm90(const Attention& attention, const Gpu& gpu, Stream stream);
void attend_sm110(const Attention& attention, const Gpu& gpu, Stream stream);

}  // namespace thor_trt
