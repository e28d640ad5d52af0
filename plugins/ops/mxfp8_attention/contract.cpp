#include "core/error.h"
#include "layers/attention_contract.h"
#include "ops/mxfp8_attention/mxfp8_attention.h"

namespace thor_trt {
namespace mxfp8_attention {
namespace {

Signature signature(const Attributes& attributes) {
  check_heads(attributes);
  std::vector<Port> inputs = mxfp8_ports();
  inputs.push_back({"like", DType::kBFloat16, /*strided=*/true});
  return {inputs, {{"y", DType::kBFloat16}}};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  return {joined_heads(inputs.back(), attributes, algebra)};
}

void check(const Call& call) {
  const Shape& like = call["like"].shape;
  require(like.rank >= 3, "like is ", like, "; it needs batch, token and feature axes");
  const int64_t tokens = count_tokens(like), padded = round_up(tokens, kMxTokens);
  const int64_t batch = like[0], heads = call.attributes.integer("heads");
  check_token_counts("like", like, tokens);
  for (int i = 0; i < kMxValue; ++i) {
    call.require_shape(kMxPayloadPorts[i], {batch, heads, padded, kHeadWidth});
    call.require_shape(kMxScalePorts[i], {batch, heads, padded, kHeadWidth / kMxBlock});
  }
  call.require_shape("value", {batch, heads, tokens, kHeadWidth});
  call.require_shape("value_scales", {batch, heads, padded / kMxBlock, kHeadWidth});
}

}  // namespace
}  // namespace mxfp8_attention

const Op& mxfp8_attention_op() {
  static const Op op{
      "Mxfp8Attention",           {{"heads", 1}},
      mxfp8_attention::signature, mxfp8_attention::output_shapes,
      mxfp8_attention::check,     mxfp8_attention::tactics(),
  };
  return op;
}

}  // namespace thor_trt
