#include <cstdlib>

#include "core/error.h"
#include "layers/attention_contract.h"
#include "ops/qk_norm_rope/qk_norm_rope.h"

namespace thor_trt {
namespace qk_norm_rope {
namespace {

Signature signature(const Attributes& attributes) {
  check_norm_and_rope_attributes(attributes);
  return {
      {{"x", DType::kBFloat16}, {"query_gain", DType::kBFloat16}, {"key_gain", DType::kBFloat16}},
      {{"y", DType::kBFloat16}}};
}

std::vector<SymbolicShape> output_shapes(const Attributes&,
                                         const std::vector<SymbolicShape>& inputs, ShapeAlgebra&) {
  return {inputs[0]};
}

void check(const Call& call) {
  require_grid(call, "x");
  check_head_columns(call, "x", "query_offset");
  check_head_columns(call, "x", "key_offset");
  check_gains(call);
  const Attributes& attributes = call.attributes;
  const int64_t width = call["key_gain"].shape[0];
  require(std::abs(attributes.integer("query_offset") - attributes.integer("key_offset")) >= width,
          "Q and K overlap; query_offset and key_offset must be at least ", width, " apart");
}

}  // namespace
}  // namespace qk_norm_rope

const Op& qk_norm_rope_op() {
  static const Op op{
      "QkNormRope",
      {{"heads", 1},
       {"query_offset", 0},
       {"key_offset", 0},
       {"epsilon", 1e-6f},
       {"rope_theta", 10000.0f}},
      qk_norm_rope::signature,
      qk_norm_rope::output_shapes,
      qk_norm_rope::check,
      qk_norm_rope::tactics(),
  };
  return op;
}

}  // namespace thor_trt
