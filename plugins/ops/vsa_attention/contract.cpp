#include "layers/vsa_contract.h"
#include "ops/vsa_attention/vsa_attention.h"

namespace thor_trt {
namespace vsa_attention {
namespace {

Signature signature(const Attributes& attributes) {
  check_heads(attributes);
  std::vector<Port> inputs = tiled_ports(attributes), outputs{{"y", DType::kBFloat16}};
  inputs.push_back({"like", DType::kBFloat16, /*strided=*/true});
  inputs.push_back({"kept_blocks", DType::kInt32});
  if (attributes.integer("output_blocks")) outputs.push_back({"blocks", DType::kInt32});
  return {inputs, outputs};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  const SymbolicShape y = joined_heads(inputs[count_tiled(attributes)], attributes, algebra);
  if (!attributes.integer("output_blocks")) return {y};
  const Dim tiles = count_vsa_tiles(y, algebra);
  return {y, {y[0], algebra.constant(attributes.integer("heads")), tiles, tiles}};
}

void check(const Call& call) {
  check_vsa_grid(call, "like");
  const Shape& like = call["like"].shape;
  const Shape tiled{like[0], call.attributes.integer("heads"),
                    token_grid(like).tiles() * kTileTokens, kHeadWidth};
  for (const Port& port : tiled_ports(call.attributes)) call.require_shape(port.name, tiled);
  call.require_shape("kept_blocks", {1});
}

}  // namespace
}  // namespace vsa_attention

const Op& vsa_attention_op() {
  static const Op op{
      "VsaAttention",
      {{"heads", 1}, {"precision", "fp8", {"fp8", "bf16"}}, {"has_gate", 0}, {"output_blocks", 0}},
      vsa_attention::signature,
      vsa_attention::output_shapes,
      vsa_attention::check,
      vsa_attention::tactics(),
  };
  return op;
}

}  // namespace thor_trt
