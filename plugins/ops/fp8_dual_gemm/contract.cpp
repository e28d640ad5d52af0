#include "core/error.h"
#include "ops/fp8_dual_gemm/fp8_dual_gemm.h"

namespace thor_trt {
namespace fp8_dual_gemm {
namespace {

Signature signature(const Attributes& attributes) {
  check_linear_attributes(attributes);
  const Format format = weight_format(attributes);
  std::vector<Port> inputs{{"x", DType::kBFloat16}};
  add_weight_ports(inputs, kGatePorts, format);
  add_weight_ports(inputs, kUpPorts, format);
  if (attributes.integer("has_bias")) {
    inputs.push_back({kGatePorts.bias, DType::kBFloat16});
    inputs.push_back({kUpPorts.bias, DType::kBFloat16});
  }
  if (attributes.choice("norm") == "rms") inputs.push_back({"norm_weight", DType::kFloat32});
  if (attributes.integer("has_input_bound")) inputs.push_back({"input_bound", DType::kFloat32});
  const bool quantised = attributes.choice("output_format") == "fp8";
  if (quantised) inputs.push_back({"output_scale", DType::kFloat32});
  return {inputs, {{"y", quantised ? DType::kInt8 : DType::kBFloat16}}};
}

std::vector<SymbolicShape> output_shapes(const Attributes&,
                                         const std::vector<SymbolicShape>& inputs, ShapeAlgebra&) {
  SymbolicShape y = inputs[0];
  y.back() = inputs[1][0];
  return {y};
}

void check(const Call& call) {
  const Format format = weight_format(call.attributes);
  const bool has_norm = call.find("norm_weight");
  const int64_t columns = check_rows(call, has_norm, true);
  check_weight(call, kGatePorts, format, columns);
  call.require_shape(kUpPorts.weight, call[kGatePorts.weight].shape);
  check_weight(call, kUpPorts, format, columns);
  if (has_norm) call.require_shape("norm_weight", {columns});
  if (call.find("input_bound")) call.require_shape("input_bound", {1});
  if (call.find("output_scale")) call.require_shape("output_scale", {1});
}

}  // namespace
}  // namespace fp8_dual_gemm

const Op& fp8_dual_gemm_op() {
  static const Op op{
      "Fp8DualGemm",
      {
          {"activation", "silu", {"silu", "gelu"}},
          {"has_bias", 0},
          {"has_input_bound", 0},
          {"norm", "none", {"none", "rms"}},
          {"epsilon", 1e-6f},
          {"output_format", "bf16", {"bf16", "fp8"}},
          {"shards", 0},
          {"weight_format", "fp8", {"fp8", "nvfp4"}},
      },
      fp8_dual_gemm::signature,
      fp8_dual_gemm::output_shapes,
      fp8_dual_gemm::check,
      fp8_dual_gemm::tactics(),
  };
  return op;
}

}  // namespace thor_trt
