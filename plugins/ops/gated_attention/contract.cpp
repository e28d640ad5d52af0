#include "layers/sequences.h"
#include "ops/gated_attention/gated_attention.h"
#include "ops/gated_attention/kernels.h"

namespace thor_trt {
namespace gated_attention {
namespace {

constexpr int kKeyCacheInput = 3, kValueCacheInput = 4;

Signature signature(const Attributes& attributes) {
  check_head_groups(attributes, "heads");
  require(attributes.real("epsilon") > 0, "epsilon must be positive");
  require(attributes.real("rope_theta") >= 1, "rope_theta must be 1 or more");
  require(attributes.real("yarn_factor") >= 1, "yarn_factor must be 1 or more");
  require(attributes.real("yarn_end") > attributes.real("yarn_start"),
          "yarn_end must be greater than yarn_start");
  const Signature ports{{{"x", DType::kBFloat16},
                         {"query_gain", DType::kFloat32},
                         {"key_gain", DType::kFloat32},
                         {"key_cache", DType::kBFloat16},
                         {"value_cache", DType::kBFloat16},
                         {"lengths", DType::kInt32},
                         {"positions", DType::kInt32}},
                        {{"y", DType::kBFloat16},
                         {"next_key_cache", DType::kBFloat16},
                         {"next_value_cache", DType::kBFloat16}}};
  return with_slots(ports, attributes);
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  SymbolicShape y = inputs[0];
  y.back() = algebra.constant(attributes.integer("heads") * kWidth);
  return {y, inputs[kKeyCacheInput], inputs[kValueCacheInput]};
}

void check(const Call& call) {
  check_sequences(call);
  const int64_t key_heads = call.attributes.integer("key_heads");
  const Shape &x = call["x"].shape, &cache = call["key_cache"].shape;
  call.require_shape("x",
                     {x[0], x[1], 2 * (call.attributes.integer("heads") + key_heads) * kWidth});
  call.require_shape("query_gain", {kWidth});
  call.require_shape("key_gain", {kWidth});
  require(cache.rank == 4 && cache[2] >= 1 && cache[2] <= kMaxSequenceTokens, "key_cache is ",
          cache, "; it must be [batch or slots, key_heads, a capacity of 1 to ", kMaxSequenceTokens,
          ", ", kWidth, "]");
  call.require_shape("key_cache", {pool_size(call, "key_cache"), key_heads, cache[2], kWidth});
  call.require_shape("value_cache", cache);
}

}  // namespace
}  // namespace gated_attention

const Op& gated_attention_op() {
  static const Op op{
      "GatedAttention",
      {{"heads", 1},
       {"key_heads", 1},
       {"epsilon", 1e-6f},
       {"rope_theta", 1e7f},
       {"yarn_factor", 1.0f},
       {"yarn_start", 0.0f},
       {"yarn_end", 1.0f},
       {"has_slots", 0}},
      gated_attention::signature,
      gated_attention::output_shapes,
      gated_attention::check,
      gated_attention::tactics(),
  };
  return op;
}

}  // namespace thor_trt
