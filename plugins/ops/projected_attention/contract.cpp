#include "core/error.h"
#include "ops/projected_attention/projected_attention.h"

namespace thor_trt {
namespace projected_attention {
namespace {

void add_layer_ports(std::vector<Port>& ports, const WeightPorts& names) {
  add_weight_ports(ports, names, Format::kNvfp4);
  ports.push_back({names.bias, DType::kBFloat16});
}

Signature signature(const Attributes& attributes) {
  check_norm_and_rope_attributes(attributes);
  check_query_block(attributes);
  check_linear_attributes(attributes);
  const bool cross = is_cross(attributes);
  require(cross || !attributes.integer("has_input_bound"),
          "self-attention takes Q, K and V as they are, so has_input_bound must be 0");
  std::vector<Port> inputs{{"x", DType::kBFloat16}};
  if (cross) {
    inputs.push_back({"norm_weight", DType::kFloat32});
    inputs.push_back({"norm_bias", DType::kFloat32});
    add_layer_ports(inputs, kQuery);
    inputs.push_back({"query_bound", DType::kFloat32});
    inputs.push_back({"context", DType::kBFloat16});
  } else {
    inputs.push_back({"residual", DType::kBFloat16});
    inputs.push_back({"kept_blocks", DType::kInt32});
    add_modulation_ports(inputs);
  }
  inputs.push_back({"query_gain", DType::kBFloat16});
  inputs.push_back({"key_gain", DType::kBFloat16});
  add_layer_ports(inputs, kOut);
  if (attributes.integer("has_input_bound")) inputs.push_back({"input_bound", DType::kFloat32});
  if (attributes.integer("has_attended_bound")) {
    inputs.push_back({"attended_bound", DType::kFloat32});
  }
  add_lora_ports(inputs, attributes, cross ? std::vector{kQuery, kOut} : std::vector{kOut});
  return {inputs, {{"y", DType::kBFloat16}}};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs, ShapeAlgebra&) {
  return {inputs[is_cross(attributes) ? 0 : 1]};
}

// `port` holds `count` of Q, K and V side by side.
void check_operands(const Call& call, const char* port, int count) {
  const Shape& shape = call[port].shape;
  const int64_t features = count * head_features(call.attributes);
  require(shape[-1] == features, port, " is ", shape, "; it must have ", features, " features");
  check_token_counts(port, shape, count_tokens(shape));
}

void check(const Call& call) {
  const Shape& x = call["x"].shape;
  const bool cross = is_cross(call.attributes);
  const int64_t width = head_features(call.attributes);
  require(x.rank >= 3, "x is ", x, "; it needs batch, token and feature axes");
  check_mode(call);
  check_gains(call);
  const int64_t columns = check_rows(call, /*has_norm=*/cross, /*is_quantised=*/cross);
  Shape y = x;
  y.dims[y.rank - 1] = check_weight(call, kOut, Format::kNvfp4, width);
  if (call.find("attended_bound")) call.require_shape("attended_bound", {1});
  if (!cross) {
    check_operands(call, "x", 3);
    call.require_shape("residual", y);
    return check_modulation(call, "gate_row", y[-1]);
  }
  require(y[-1] == columns, "out_weight gives ", y[-1], " features, but x has ", columns);
  check_token_counts("x", x, count_tokens(x));
  check_operands(call, "context", 2);
  call.require_shape("norm_weight", {columns});
  call.require_shape("norm_bias", {columns});
  const int64_t given = check_weight(call, kQuery, Format::kNvfp4, columns);
  require(given == width, "query_weight gives ", given, " features, but the heads have ", width);
  call.require_shape("query_bound", {2});
}

}  // namespace
}  // namespace projected_attention

const Op& projected_attention_op() {
  static const Op op{
      "ProjectedAttention",
      {
          {"heads", 1},
          {"mode", "self", {"self", "cross"}},
          {"epsilon", 1e-6f},
          {"rope_theta", 10000.0f},
          {"gate_row", 2},
          {"shards", 0},
          {"has_input_bound", 0},
          {"has_attended_bound", 0},
          {"query_block", kQuerySpan},
          {"has_lora", 0},
      },
      projected_attention::signature,
      projected_attention::output_shapes,
      projected_attention::check,
      projected_attention::tactics(),
  };
  return op;
}

}  // namespace thor_trt
