#include "layers/normed_attention.h"

#include <algorithm>

#include "layers/attention_tactics.h"

namespace thor_trt {
namespace {

constexpr int kMostSlices = kScalesPerKeyBlock;  // Of a block of tokens.
// Enough slices of Q, or of K. Each one's sums cost memory traffic, but cross-attention has none.
constexpr int kEnoughSlices = 128, kEnoughCrossSlices = 384;

// A thread block packs its tokens in turn, so a few would load the SMs unevenly. This sets the
// order of the sums, so it goes by neither the GPU nor the batch.
int32_t count_slices(int32_t blocks, int32_t enough) {
  int32_t slices = kMostSlices;
  while (slices > 1 && slices * blocks > enough) slices /= 2;
  return slices;
}

// An engine's workspace is sized for its longest input, so a shorter one must never need more.
float* take_sums(Workspace& workspace, const HeadLayout& layout, int32_t blocks) {
  const int32_t most_sliced = std::min(kMostSlices * blocks, kEnoughSlices);
  return workspace.take<float>(layout.elements(std::max(blocks, most_sliced)));
}

}  // namespace

NormedAttention::NormedAttention(const Call& call, Format format, Workspace& workspace) {
  const Attributes& attributes = call.attributes;
  const Shape& x = call["x"].shape;
  const HeadLayout layout = head_layout(call, x, format);
  attention.layout = pack.layout = layout;
  attention.queries = static_cast<int32_t>(count_tokens(x));
  attention.keys = static_cast<int32_t>(count_tokens(call[key_source(attributes)].shape));
  pack.query.gain = call.data<uint8_t>("query_gain");
  pack.key.gain = call.data<uint8_t>("key_gain");
  pack.epsilon = attributes.real("epsilon");

  const int32_t queries = round_up(attention.queries, kQuerySpan);
  const int32_t keys = round_up(attention.keys, kKeyBlock);
  const int64_t key_blocks = int64_t{layout.batch} * layout.heads * (keys / kKeyBlock);
  attention.q = pack.query.tiles = take_tiles(workspace, layout, queries, 1);
  attention.k = pack.key.tiles = take_tiles(workspace, layout, keys, kKeysPerScale);
  attention.v = take_tiles(workspace, layout, keys, kKeyBlock);
  pack.key_samples = workspace.take<float>(layout.elements(kKeySampleParts));
  pack.slices = count_slices(std::max(queries, keys) / kKeyBlock,
                             is_cross(attributes) ? kEnoughCrossSlices : kEnoughSlices);
  if (is_cross(attributes)) return;

  rope = {token_grid(x), attributes.real("rope_theta"),
          workspace.take<float>(int64_t{attention.queries} * kHeadWidth)};
  pack.rope = rope.data;
  pack.query.sums = take_sums(workspace, layout, queries / kKeyBlock);
  pack.key.sums = take_sums(workspace, layout, keys / kKeyBlock);
  attention.choice.queries = attributes.integer("query_block");
  const int64_t query_blocks = ceil_div(attention.queries, attention.choice.queries);
  attention.choice.kept = call.data<int32_t>("kept_blocks");
  attention.choice.blocks = call.find("blocks")
                                ? call.data<int32_t>("blocks")
                                : workspace.take<int32_t>(key_blocks * query_blocks);
}

void NormedAttention::launch(AttentionCore attend, const Gpu& gpu, Stream stream) const {
  if (pack.rope) fill_rope_table(rope, stream);
  pack_queries_and_keys(pack, stream);
  if (attention.choice.blocks) select_blocks(pack, attention.choice, stream);
  pack_values(pack.layout, values, attention.v, ValueScales::kFindForEachBlock, stream);
  attend(attention, gpu, stream);
}

}  // namespace thor_trt
