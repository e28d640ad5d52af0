#include "layers/normed_attention.h"

#include "layers/attention_tactics.h"

namespace thor_trt {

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
  if (is_cross(attributes)) return;

  rope = {token_grid(x), attributes.real("rope_theta"),
          workspace.take<float>(int64_t{attention.queries} * kHeadWidth)};
  pack.rope = rope.data;
  pack.query.sums = workspace.take<float>(layout.elements(queries / kKeyBlock));
  pack.key.sums = workspace.take<float>(layout.elements(keys / kKeyBlock));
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
