// Each of Q, K and V is read once and packed; the packing of Q and K also pools them for the
// choice of blocks. The tactics differ only in the core that then attends.
#include "core/workspace.h"
#include "device/attention_contract.h"
#include "ops/sparse_attention/sparse_attention.h"

namespace thor_trt::sparse_attention {
namespace {

using Core = void (*)(const Attention&, const Gpu&, Stream);

const char* arithmetic(const Attributes& attributes) {
  return attributes.choice("precision") == "fp8" ? "fp8" : "bf16";
}

struct Steps {
  Steps(const Call& call, Workspace& workspace) {
    const Attributes& attributes = call.attributes;
    const Shape& x = call["x"].shape;
    const HeadLayout layout{attributes.choice("precision") == "fp8" ? Format::kE4m3 : Format::kBf16,
                            static_cast<int32_t>(x[0]), attributes.integer("heads")};
    attention.layout = pack.layout = layout;
    attention.queries = static_cast<int32_t>(count_tokens(x));
    attention.keys = static_cast<int32_t>(count_tokens(call[key_source(attributes)].shape));

    const int32_t queries = round_up(attention.queries, kQueryBlock);
    const int32_t keys = round_up(attention.keys, kKeyBlock);
    const int64_t key_blocks = int64_t{layout.batch} * layout.heads * (keys / kKeyBlock);
    const auto take_tiles = [&](int32_t tokens, int64_t scales) {
      return HeadTiles{workspace.take(layout.bytes(tokens)), tokens, workspace.take<float>(scales)};
    };
    attention.q = pack.query.tiles = take_tiles(queries, layout.heads);
    attention.k = pack.key.tiles = take_tiles(keys, layout.heads);
    attention.v = take_tiles(keys, key_blocks);
    pack.key_samples = workspace.take<float>(layout.elements(kKeySampleParts));
    if (is_cross(attributes)) return;

    rope = {static_cast<int32_t>(x[1]), static_cast<int32_t>(x[2]), static_cast<int32_t>(x[3]),
            attributes.real("rope_theta"),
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

template <Core kAttend>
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
  pack_values(pack.layout, head_rows(call, keys, "value_offset"), attention.v, stream);
  kAttend(attention, gpu, stream);
}

}  // namespace

std::vector<Tactic> tactics() {
  return {
      {kSm90Tactic, "sm90", refuses_all_but_hopper, arithmetic, reserve, launch<attend_sm90>},
      {kPortableTactic, "portable", refuses_before_ampere, arithmetic, reserve,
       launch<attend_portable>},
  };
}

}  // namespace thor_trt::sparse_attention
