#include "layers/head_sources.h"
#include "layers/vsa_contract.h"
#include "ops/vsa64_tile/vsa64_tile.h"

namespace thor_trt {
namespace vsa64_tile {
namespace {

constexpr int64_t kMaxIndexedSlots = 65535 * kBlockSlots;  // A grid's second axis.

Signature signature(const Attributes& attributes) {
  std::vector<Port> inputs = head_sources::ports(attributes, count_tiled(attributes));
  if (!head_sources::is_fused(attributes)) inputs.push_back({"source_index", DType::kInt32});
  return {inputs, tiled_ports(attributes)};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  const Dim slots =
      head_sources::is_fused(attributes)
          ? algebra.product(count_vsa_tiles(inputs[0], algebra), algebra.constant(kTileTokens))
          : inputs.back()[0];
  const SymbolicShape tiled{inputs[0][0], algebra.constant(attributes.integer("heads")), slots,
                            algebra.constant(kHeadWidth)};
  return std::vector(count_tiled(attributes), tiled);
}

void check(const Call& call) {
  head_sources::check(call, count_tiled(call.attributes));
  if (head_sources::is_fused(call.attributes)) return check_vsa_grid(call, "x");
  const Shape& index = call["source_index"].shape;
  require(index.rank == 1 && index[0] <= kMaxIndexedSlots, "source_index is ", index,
          "; it must be a list of at most ", kMaxIndexedSlots, " slots");
  require(index[0] == 0 || call["q"].shape[1] > 0, "q has no tokens to fill the slots from");
}

}  // namespace
}  // namespace vsa64_tile

const Op& vsa64_tile_op() {
  static const Op op{
      "Vsa64Tile",
      {
          {"heads", 1},
          {"source", "fused", {"fused", "strided"}},
          {"has_gate", 0},
          {"query_offset", 0},
          {"key_offset", 0},
          {"value_offset", 0},
          {"gate_offset", 0},
      },
      vsa64_tile::signature,
      vsa64_tile::output_shapes,
      vsa64_tile::check,
      vsa64_tile::tactics(),
  };
  return op;
}

}  // namespace thor_trt
