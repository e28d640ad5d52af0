// Each of Q, K and V is read once and packed; the packing of Q and K also pools them for the
// choice of blocks. The tactics differ only in the core that then attends.
#include "device/attention_tactics.h"
#include "ops/sparse_attention/sparse_attention.h"

namespace thor_trt::sparse_attention {
namespace {

struct Steps {
  Steps(const Call& call, Workspace& workspace) {
    const Attributes& attributes = call.attributes;
    const Shape& x = call["x"].shape;
    const HeadLayout layout = head_layout(call, x, precision(attributes));
    attention.layout = pack.layout = layout;
    attention.queries = static_cast<int32_t>(count_tokens(x));
    attention.keys = static_cast<int32_t>(count_tokens(call[key_source(attributes)].shape));

    const int32_t queries = round_up(attention.queries, kQueryBlock);
    const int32_t keys = round_up(attention.keys, kKeyBlock);
    const int64_t key_blocks = int64_t{layout.batch} * layout.heads * (keys / kKeyBlock);
    attention.q = pack.query.tiles = take_tiles(workspace, layout, queries);
    attention.k = pack.key.tiles = take_tiles(workspace, layout, keys);
    attention.v = take_tiles(workspace, layout, keys, keys / kKeyBlock);
    pack.key_samples = workspace.take<float>(layout.elements(kKeySampleParts));
    if (is_cross(attributes)) return;

    rope = {token_grid(x), attributes.real("rope_theta"),
            workspace.take<float>(int64_t{attention.queries} * kHeadWidth)};
    pack.rope = rope.data;
    pack.query.sums = workspace.take<float>(layout.elements(queries / kKeyBlock));
    pack.key.sums = workspace.take<float>(layout.elements(keys / kKeyBlock));
    attention.choice.kept = call.data<int32_t>("kept_blocks");
    attention.choice.blocks = attributes.integer("output_blocks")
                                  ? call.data<int32_t>("blocks")
                                  : workspace.take<int32_t>(key_blocks * (queries / kQueryBlock));
  }

  RopeTable rope;
  PackQueriesAndKeys pack;
  Attention attention;
};

void reserve(const Call& call, Workspace& workspace) { Steps(call, workspace); }

template <AttentionCore kAttend>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  auto [rope, pack, attention] = Steps(call, workspace);
  const char* keys = key_source(call.attributes);
  pack.query.rows = head_rows(call, "x", "query_offset");
  pack.query.gain = call.data<uint8_t>("query_gain");
  pack.key.rows = head_rows(call, keys, "key_offset");
  pack.key.gain = call.data<uint8_t>("key_gain");
  pack.epsilon = call.attributes.real("epsilon");
  attention.out = call.data<uint8_t>("y");

  const bool self = !is_cross(call.attributes);
  if (self) fill_rope_table(rope, stream);
  pack_queries_and_keys(pack, stream);
  if (self) select_blocks(pack, attention.choice, stream);
  pack_values(pack.layout, head_rows(call, keys, "value_offset"), attention.v,
              ValueScales::kFindForEachBlock, stream);
  kAttend(attention, gpu, stream);
}

}  // namespace

std::vector<Tactic> tactics() {
  return attention_tactics(precision_name, reserve, launch<attend_sm110>, launch<attend_sm90>,
                           launch<attend_portable>);
}

}  // namespace thor_trt::sparse_attention
