#include "layers/attention_tactics.h"
#include "layers/vsa_contract.h"
#include "ops/vsa_attention/vsa_attention.h"

namespace thor_trt::vsa_attention {
namespace {

struct Steps {
  Steps(const Call& call, Workspace& workspace) {
    const Shape& like = call["like"].shape;
    const HeadLayout layout = head_layout(call, like, precision(call.attributes));
    const HeadLayout wide = head_layout(call, like);
    const TokenGrid grid = token_grid(like);
    const int64_t all_tiles = int64_t{layout.batch} * layout.heads * grid.tiles();

    fine = take_attention(workspace, layout, grid.tiles() * kTileTokens);
    fine.grid = grid;
    fine.choice.kept = call.data<int32_t>("kept_blocks");
    fine.choice.blocks = call.attributes.integer("output_blocks")
                             ? call.data<int32_t>("blocks")
                             : workspace.take<int32_t>(all_tiles * grid.tiles());
    fine.out = call.data<uint8_t>("y");
    if (call.attributes.integer("has_gate")) {
      coarse = take_attention(workspace, wide, grid.tiles());
      fine.coarse = coarse.out = workspace.take(wide.bytes(grid.tiles()));
      fine.gate = call.data<uint8_t>("gate");
    }

    summary.layout = layout;
    summary.grid = grid;
    for (int i = 0; i < kOperands; ++i) {
      summary.tiled[i] = call.data<uint8_t>(kTiledPorts[i]);
      summary.means[i] = workspace.take(wide.bytes(grid.tiles()));
    }
    if (layout.format == Format::kBf16) return;
    summary.largest_values = workspace.take<float>(all_tiles);
    summary.typical_key = workspace.take<float>(layout.elements(1));
    summary.value_scales = fine.v.scales;
  }

  Summary summary;
  Attention coarse, fine;
};

// From BF16 [batch, heads, tokens, 128].
void pack(const uint8_t* const (&operands)[kOperands], const Summary& summary,
          const Attention& attention, Stream stream) {
  const int64_t row_bytes = 2 * kHeadWidth, head_bytes = attention.keys * row_bytes;
  const auto rows = [&](int i) {
    return HeadRows{operands[i], attention.keys, attention.layout.heads * head_bytes, row_bytes,
                    head_bytes};
  };
  if (attention.layout.format == Format::kE4m3) {
    round_tiles(summary, attention.q, attention.k, stream);
  } else {
    pack_tokens(attention.layout, rows(0), attention.q, stream);
    pack_tokens(attention.layout, rows(kKey), attention.k, stream);
  }
  pack_values(attention.layout, rows(kValue), attention.v, ValueScales::kGivenForEachHead, stream);
}

template <AttentionCore kAttend>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  const auto [summary, coarse, fine] = Steps(call, workspace);
  summarise(summary, stream);
  select_tiles(summary, fine.choice, stream);
  if (fine.gate) {
    pack({summary.means[0], summary.means[1], summary.means[2]}, summary, coarse, stream);
    kAttend(coarse, gpu, stream);
  }
  pack(summary.tiled, summary, fine, stream);
  kAttend(fine, gpu, stream);
}

}  // namespace

std::vector<Tactic> tactics() {
  return attention_tactics(
      precision_name, [](const Call& call, Workspace& workspace) { Steps(call, workspace); },
      launch<attend_sm110>, launch<attend_sm90>, launch<attend_portable>);
}

}  // namespace thor_trt::vsa_attention
