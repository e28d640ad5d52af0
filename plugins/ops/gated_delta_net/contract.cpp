#include "layers/sequences.h"
#include "ops/gated_delta_net/gated_delta_net.h"
#include "ops/gated_delta_net/kernels.h"

namespace thor_trt {
namespace gated_delta_net {
namespace {

constexpr int kConvStateInput = 6, kStateInput = 7, kRecordsInput = 11;
constexpr int64_t kVector = 8;

Signature signature(const Attributes& attributes) {
  check_head_groups(attributes, "value_heads");
  require(attributes.integer("gates_offset") >= 0, "gates_offset must not be negative");
  require(attributes.real("epsilon") > 0, "epsilon must be positive");
  const int32_t drafts = attributes.integer("max_drafts");
  require(drafts >= 0 && drafts <= kMaxDrafts, "max_drafts is ", drafts, "; it must be 0 to ",
          kMaxDrafts);
  require(!drafts || attributes.integer("has_slots"), "max_drafts needs has_slots");
  Signature ports{{{"x", DType::kBFloat16},
                   {"gates", DType::kBFloat16},
                   {"conv_weight", DType::kBFloat16},
                   {"a_log", DType::kFloat32},
                   {"dt_bias", DType::kFloat32},
                   {"norm_gain", DType::kFloat32},
                   {"conv_state", DType::kBFloat16},
                   {"state", DType::kFloat32},
                   {"lengths", DType::kInt32},
                   {"positions", DType::kInt32}},
                  {{"y", DType::kBFloat16},
                   {"next_conv_state", DType::kBFloat16},
                   {"next_state", DType::kFloat32}}};
  ports = with_slots(ports, attributes);
  if (drafts) {
    ports.inputs.push_back({"records", DType::kFloat32});
    ports.outputs.push_back({"next_records", DType::kFloat32});
  }
  return ports;
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  SymbolicShape y = inputs[0];
  y.back() = algebra.constant(attributes.integer("value_heads") * kWidth);
  std::vector<SymbolicShape> shapes{y, inputs[kConvStateInput], inputs[kStateInput]};
  if (attributes.integer("max_drafts")) shapes.push_back(inputs[kRecordsInput]);
  return shapes;
}

void check(const Call& call) {
  check_sequences(call);
  const int64_t heads = call.attributes.integer("value_heads");
  const int64_t conv_width = (2 * call.attributes.integer("key_heads") + heads) * kWidth;
  const Shape &x = call["x"].shape, &gates = call["gates"].shape;
  require(x[2] >= conv_width + heads * kWidth && x[2] % kVector == 0, "x has ", x[2],
          " features; it needs ", conv_width + heads * kWidth,
          " or more for q, k, v and z, and a multiple of ", kVector);
  const int64_t gate_columns = call.attributes.integer("gates_offset") + 2 * heads;
  require(gates.rank == 3 && gates[0] == x[0] && gates[1] == x[1] && gates[2] >= gate_columns,
          "gates is ", gates, "; it must be [", x[0], ", ", x[1], ", at least ", gate_columns, "]");
  call.require_shape("conv_weight", {conv_width, kTaps});
  call.require_shape("a_log", {heads});
  call.require_shape("dt_bias", {heads});
  call.require_shape("norm_gain", {kWidth});
  const int64_t pool = pool_size(call, "conv_state");
  const int64_t drafts = call.attributes.integer("max_drafts");
  call.require_shape("conv_state", {pool, kHistory + drafts, conv_width});
  call.require_shape("state", {pool, heads, kWidth, kWidth});
  if (drafts) call.require_shape("records", {pool, heads, 1 + 2 * drafts, kWidth});
}

}  // namespace
}  // namespace gated_delta_net

const Op& gated_delta_net_op() {
  static const Op op{
      "GatedDeltaNet",
      {{"key_heads", 1},
       {"value_heads", 1},
       {"gates_offset", 0},
       {"epsilon", 1e-6f},
       {"has_slots", 0},
       {"max_drafts", 0}},
      gated_delta_net::signature,
      gated_delta_net::output_shapes,
      gated_delta_net::check,
      gated_delta_net::tactics(),
  };
  return op;
}

}  // namespace thor_trt
