#include "core/error.h"
#include "ops/fused_linear/fused_linear.h"

namespace thor_trt {
namespace fused_linear {

Format weight_format(const Attributes& attributes) {
  return format_named(attributes.choice("weight_format"));
}

namespace {

// Its rows can be cut anywhere, since only x and y have any.
bool is_bare_product(const Attributes& attributes) {
  const std::string& norm = attributes.choice("norm");
  return weight_format(attributes) != Format::kBf16 && (norm == "none" || norm == "rms") &&
         attributes.choice("epilogue") == "none" && !attributes.integer("has_input_bound") &&
         !attributes.integer("has_lora") && !attributes.integer("has_side");
}

Signature signature(const Attributes& attributes) {
  check_linear_attributes(attributes);
  const std::string &norm = attributes.choice("norm"), &epilogue = attributes.choice("epilogue");
  require(!attributes.integer("has_input_bound") || weight_format(attributes) != Format::kBf16,
          "BF16 activations have no scale, so has_input_bound must be 0");
  require(attributes.integer("rounds_inputs") || is_bare_product(attributes),
          "rounds_inputs=0 takes quantised weights, a bias and an RMS norm, and no other norm, "
          "epilogue, input bound, LoRA or side weight");
  std::vector<Port> inputs{{"x", DType::kBFloat16}};
  add_weight_ports(inputs, kPorts, weight_format(attributes));
  if (attributes.integer("has_bias")) inputs.push_back({"bias", DType::kBFloat16});
  if (norm == "affine" || norm == "rms") inputs.push_back({"norm_weight", DType::kFloat32});
  if (norm == "affine") inputs.push_back({"norm_bias", DType::kFloat32});
  if (norm == "modulated" || epilogue == "gated_residual") add_modulation_ports(inputs);
  if (epilogue == "residual" || epilogue == "gated_residual") {
    inputs.push_back({"residual", DType::kBFloat16});
  }
  if (attributes.integer("has_input_bound")) inputs.push_back({"input_bound", DType::kFloat32});
  add_lora_ports(inputs, attributes, {kPorts});
  if (!attributes.integer("has_side")) return {inputs, {{"y", DType::kBFloat16}}};
  add_weight_ports(inputs, kSidePorts, Format::kBf16);
  return {inputs, {{"y", DType::kBFloat16}, {"side_y", DType::kBFloat16}}};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs, ShapeAlgebra&) {
  SymbolicShape y = inputs[0];
  y.back() = inputs[1][0];
  if (!attributes.integer("has_side")) return {y};
  SymbolicShape side_y = y;
  side_y.back() = inputs.back()[0];
  return {y, side_y};
}

void check(const Call& call) {
  const std::string& norm = call.attributes.choice("norm");
  const Format format = weight_format(call.attributes);
  const int64_t columns = check_rows(call, norm != "none", format != Format::kBf16);
  Shape y = call["x"].shape;
  y.dims[y.rank - 1] = check_weight(call, kPorts, format, columns);
  if (call.find("norm_weight")) call.require_shape("norm_weight", {columns});
  if (call.find("norm_bias")) call.require_shape("norm_bias", {columns});
  if (norm == "modulated") {
    check_modulation(call, "shift_row", columns);
    check_modulation(call, "scale_row", columns);
  }
  if (call.attributes.choice("epilogue") == "gated_residual") {
    check_modulation(call, "gate_row", y[-1]);
  }
  if (call.find("residual")) call.require_shape("residual", y);
  if (call.find("side_weight")) check_weight(call, kSidePorts, Format::kBf16, columns);
}

}  // namespace
}  // namespace fused_linear

const Op& fused_linear_op() {
  static const Op op{
      "FusedLinear",
      {
          {"weight_format", "bf16", {"bf16", "fp8", "nvfp4"}},
          {"has_bias", 1},
          {"norm", "none", {"none", "plain", "affine", "modulated", "rms"}},
          {"epsilon", 1e-6f},
          {"epilogue", "none", {"none", "gelu", "residual", "gated_residual"}},
          {"shift_row", 0},
          {"scale_row", 1},
          {"gate_row", 2},
          {"shards", 0},
          {"has_input_bound", 0},
          {"has_lora", 0},
          {"has_side", 0},
          {"rounds_inputs", 1},
      },
      fused_linear::signature,
      fused_linear::output_shapes,
      fused_linear::check,
      fused_linear::tactics(),
  };
  return op;
}

}  // namespace thor_trt
