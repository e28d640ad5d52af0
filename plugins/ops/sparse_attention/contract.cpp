#include "core/error.h"
#include "layers/attention_contract.h"
#include "ops/sparse_attention/sparse_attention.h"

namespace thor_trt {
namespace sparse_attention {
namespace {

Signature signature(const Attributes& attributes) {
  check_norm_and_rope_attributes(attributes);
  check_query_block(attributes);
  std::vector<Port> inputs{{"x", DType::kBFloat16}};
  if (is_cross(attributes)) inputs.push_back({"context", DType::kBFloat16});
  inputs.push_back({"query_gain", DType::kBFloat16});
  inputs.push_back({"key_gain", DType::kBFloat16});
  if (!is_cross(attributes)) inputs.push_back({"kept_blocks", DType::kInt32});
  std::vector<Port> outputs{{"y", DType::kBFloat16}};
  if (attributes.integer("output_blocks")) {
    require(!is_cross(attributes), "cross-attention is dense, so output_blocks must be 0");
    outputs.push_back({"blocks", DType::kInt32});
  }
  return {inputs, outputs};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  const int64_t heads = attributes.integer("heads");
  const SymbolicShape y = joined_heads(inputs[0], attributes, algebra);
  if (!attributes.integer("output_blocks")) return {y};
  const Dim tokens = count_tokens(y, algebra);
  const Dim queries = algebra.constant(attributes.integer("query_block"));
  return {y,
          {y[0], algebra.constant(heads), algebra.ceil_div(tokens, queries),
           algebra.ceil_div(tokens, algebra.constant(kKeyBlock))}};
}

void check(const Call& call) {
  check_mode(call);
  check_head_columns(call, "x", "query_offset");
  check_head_columns(call, key_source(call.attributes), "key_offset");
  check_head_columns(call, key_source(call.attributes), "value_offset");
  check_gains(call);
}

}  // namespace
}  // namespace sparse_attention

const Op& sparse_attention_op() {
  static const Op op{
      "SparseAttention",
      {
          {"heads", 1},
          {"mode", "self", {"self", "cross"}},
          {"precision", "fp8", {"fp8", "bf16"}},
          {"query_offset", 0},
          {"key_offset", 0},
          {"value_offset", 0},
          {"epsilon", 1e-6f},
          {"rope_theta", 10000.0f},
          {"output_blocks", 0},
          {"query_block", kQuerySpan},
      },
      sparse_attention::signature,
      sparse_attention::output_shapes,
      sparse_attention::check,
      sparse_attention::tactics(),
  };
  return op;
}

}  // namespace thor_trt
