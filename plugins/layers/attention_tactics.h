// What the tactics of every op around an attention core share.
#pragma once

#include <algorithm>

#include "core/workspace.h"
#include "layers/attention_contract.h"

namespace thor_trt {

inline Format precision(const Attributes& attributes) {
  return attributes.choice("precision") == "fp8" ? Format::kE4m3 : Format::kBf16;
}

inline const char* precision_name(const Attributes& attributes) {
  return precision(attributes) == Format::kE4m3 ? "fp8" : "bf16";
}

inline HeadLayout head_layout(const Call& call, const Shape& any, Format format = Format::kBf16) {
  return {format, static_cast<int32_t>(any[0]), call.attributes.integer("heads")};
}

// BF16 tiles have no scales.
inline HeadTiles take_tiles(Workspace& workspace, const HeadLayout& layout, int32_t padded_tokens,
                            int32_t tokens_per_scale) {
  HeadTiles tiles{workspace.take(layout.bytes(padded_tokens)), padded_tokens};
  if (layout.format == Format::kBf16) return tiles;
  const int64_t scales_per_head = padded_tokens / std::max(tokens_per_scale, 1);
  tiles.scales = workspace.take<float>(scales_per_head * layout.batch * layout.heads);
  return tiles;
}

// Tiles for VSA, or for dense attention in BF16.
inline Attention take_attention(Workspace& workspace, const HeadLayout& layout, int32_t tokens) {
  const int32_t keys = round_up(tokens, kKeyBlock);
  Attention attention;
  attention.layout = layout;
  attention.queries = attention.keys = tokens;
  attention.q = take_tiles(workspace, layout, round_up(tokens, kQuerySpan), 1);
  attention.k = take_tiles(workspace, layout, keys, kTileTokens);
  attention.v = take_tiles(workspace, layout, keys, keys);
  return attention;
}

inline std::vector<Tactic> attention_tactics(decltype(Tactic::arithmetic) arithmetic,
                                             decltype(Tactic::reserve) reserve,
                                             decltype(Tactic::launch) sm110,
                                             decltype(Tactic::launch) sm90,
                                             decltype(Tactic::launch) portable) {
  return {
      {kSm110Tactic, "sm110", refuses_all_but_thor, arithmetic, reserve, sm110, /*unproven=*/true},
      {kSm90Tactic, "sm90", refuses_all_but_hopper, arithmetic, reserve, sm90},
      {kPortableTactic, "portable", refuses_before_ampere, arithmetic, reserve, portable}};
}

// The one tactic of an op that only moves or re-encodes bytes.
inline std::vector<Tactic> packing_tactics(decltype(Tactic::launch) launch) {
  return {{kPortableTactic, "portable", refuses_before_ampere,
           [](const Attributes&) { return "exact"; }, [](const Call&, Workspace&) {}, launch}};
}

}  // namespace thor_trt
