// y = untile(fine + gate * coarse). Both branches run on the shared attention core.
#pragma once

#include "core/op.h"
#include "device/attention/attention.h"

namespace thor_trt::vsa_attention {

constexpr int kOperands = 3, kKey = 1, kValue = 2;

// What one pass over the tiled Q, K and V finds out.
struct Summary {
  HeadLayout layout;
  TokenGrid grid;
  const uint8_t* tiled[kOperands] = {};  // BF16 [batch, heads, slots, 128].
  uint8_t* means[kOperands] = {};        // BF16 [batch, heads, tiles, 128].

  // Not in BF16.
  float* largest_values = nullptr;  // [batch, heads, tiles]
  float* typical_key = nullptr;     // [batch, heads, 128]
  float* value_scales = nullptr;    // [batch, heads]
};

void summarise(const Summary& summary, Stream stream);
void select_tiles(const Summary& summary, const BlockChoice& choice, Stream stream);
// Fills the INT8 tiles of Q and K, and their scales.
void round_tiles(const Summary& summary, const HeadTiles& q, const HeadTiles& k, Stream stream);
std::vector<Tactic> tactics();

}  // namespace thor_trt::vsa_attention
