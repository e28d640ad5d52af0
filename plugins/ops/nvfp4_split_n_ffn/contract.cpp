#include "core/error.h"
#include "ops/nvfp4_split_n_ffn/nvfp4_split_n_ffn.h"

namespace thor_trt {
namespace nvfp4_split_n_ffn {
namespace {

Signature signature(const Attributes& attributes) {
  check_linear_attributes(attributes);
  std::vector<Port> inputs{{"x", DType::kBFloat16}};
  add_weight_ports(inputs, kUp, Format::kNvfp4);
  inputs.push_back({kUp.bias, DType::kBFloat16});
  inputs.push_back({"hidden_bound", DType::kFloat32});
  add_weight_ports(inputs, kDown, Format::kNvfp4);
  inputs.push_back({kDown.bias, DType::kBFloat16});
  add_modulation_ports(inputs);
  if (attributes.integer("has_input_bound")) inputs.push_back({"input_bound", DType::kFloat32});
  add_lora_ports(inputs, attributes, {kUp, kDown});
  return {inputs, {{"y", DType::kBFloat16}}};
}

std::vector<SymbolicShape> output_shapes(const Attributes&,
                                         const std::vector<SymbolicShape>& inputs, ShapeAlgebra&) {
  return {inputs[0]};
}

void check(const Call& call) {
  const int64_t columns = check_rows(call, /*has_norm=*/true, /*is_quantised=*/true);
  const int64_t hidden = check_weight(call, kUp, Format::kNvfp4, columns);
  const int64_t given = check_weight(call, kDown, Format::kNvfp4, hidden);
  require(given == columns, "down_weight gives ", given, " features, but x has ", columns);
  call.require_shape("hidden_bound", {2});
  for (const char* row : {"shift_row", "scale_row", "gate_row"}) {
    check_modulation(call, row, columns);
  }
}

}  // namespace
}  // namespace nvfp4_split_n_ffn

const Op& nvfp4_split_n_ffn_op() {
  static const Op op{
      "Nvfp4SplitNFfn",
      {{"epsilon", 1e-6f},
       {"shift_row", 3},
       {"scale_row", 4},
       {"gate_row", 5},
       {"shards", 0},
       {"has_input_bound", 0},
       {"has_lora", 0}},
      nvfp4_split_n_ffn::signature,
      nvfp4_split_n_ffn::output_shapes,
      nvfp4_split_n_ffn::check,
      nvfp4_split_n_ffn::tactics(),
  };
  return op;
}

}  // namespace thor_trt
