#include "core/error.h"
#include "layers/head_sources.h"
#include "ops/mxfp8_pack/mxfp8_pack.h"

namespace thor_trt {
namespace mxfp8_pack {
namespace {

Signature signature(const Attributes& attributes) {
  return {head_sources::ports(attributes, kMxOperands), mxfp8_ports()};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  const SymbolicShape& first = inputs[0];
  require(first.size() >= 3, "the inputs need batch, token and feature axes");
  const Dim tokens = head_sources::is_fused(attributes) ? count_tokens(first, algebra) : first[1];
  const Dim tiles = algebra.ceil_div(tokens, algebra.constant(kMxTokens));
  const auto shape = [&](Dim rows, int64_t columns) {
    return SymbolicShape{first[0], algebra.constant(attributes.integer("heads")), rows,
                         algebra.constant(columns)};
  };
  const Dim padded = algebra.product(tiles, algebra.constant(kMxTokens));
  const SymbolicShape payload = shape(padded, kHeadWidth),
                      scales = shape(padded, kHeadWidth / kMxBlock);
  return {payload,
          scales,
          payload,
          scales,
          shape(tokens, kHeadWidth),
          shape(algebra.product(tiles, algebra.constant(kMxTokens / kMxBlock)), kHeadWidth)};
}

}  // namespace
}  // namespace mxfp8_pack

const Op& mxfp8_pack_op() {
  static const Op op{
      "Mxfp8Pack",
      {
          {"heads", 1},
          {"source", "fused", {"fused", "strided"}},
          {"query_offset", 0},
          {"key_offset", 0},
          {"value_offset", 0},
      },
      mxfp8_pack::signature,
      mxfp8_pack::output_shapes,
      [](const Call& call) { head_sources::check(call, kMxOperands); },
      mxfp8_pack::tactics(),
  };
  return op;
}

}  // namespace thor_trt
