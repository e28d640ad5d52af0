#include "device/attention_contract.h"

#include "core/error.h"

namespace thor_trt {
namespace {

constexpr int64_t kMaxTokens = int64_t{kMaxKeyBlocks} * kKeyBlock;
constexpr int64_t kMaxBatch = 1023;  // Times the heads, it fits any axis of a grid.
constexpr int64_t kVector = 8;

int64_t head_columns(const Call& call) { return call.attributes.integer("heads") * kHeadWidth; }

}  // namespace

Dim count_tokens(const SymbolicShape& shape, ShapeAlgebra& algebra) {
  Dim tokens = algebra.constant(1);
  for (size_t axis = 1; axis + 1 < shape.size(); ++axis) {
    tokens = algebra.product(tokens, shape[axis]);
  }
  return tokens;
}

int64_t count_tokens(const Shape& shape) {
  int64_t tokens = 1;
  for (int axis = 1; axis + 1 < shape.rank; ++axis) tokens *= shape[axis];
  return tokens;
}

void check_heads(const Attributes& attributes) {
  const int32_t heads = attributes.integer("heads");
  require(heads >= 1 && heads <= kMaxHeads, "heads is ", heads, "; it must be 1 to ", kMaxHeads);
}

void check_norm_and_rope_attributes(const Attributes& attributes) {
  check_heads(attributes);
  require(attributes.real("epsilon") > 0, "epsilon must be positive");
  require(attributes.real("rope_theta") > 0, "rope_theta must be positive");
}

void check_gains(const Call& call) {
  call.require_shape("query_gain", {head_columns(call)});
  call.require_shape("key_gain", {head_columns(call)});
}

void require_grid(const Call& call, const char* port) {
  const Shape& shape = call[port].shape;
  require(shape.rank == 5, port, " is ", shape,
          "; it must be [batch, frames, height, width, features]");
}

void check_head_columns(const Call& call, const char* port, const char* offset_attribute) {
  const Shape& shape = call[port].shape;
  require(shape.rank >= 3, port, " is ", shape, "; it needs batch, token and feature axes");
  require(shape[0] <= kMaxBatch && count_tokens(shape) <= kMaxTokens, port, " is ", shape,
          "; the most is a batch of ", kMaxBatch, " with ", kMaxTokens, " tokens each");
  const int64_t offset = call.attributes.integer(offset_attribute);
  require(offset >= 0 && offset + head_columns(call) <= shape[-1], port, " has ", shape[-1],
          " features, too few for ", head_columns(call), " from ", offset_attribute, " ", offset);
  require(offset % kVector == 0 && shape[-1] % kVector == 0, offset_attribute,
          " and the features of ", port, " must be multiples of ", kVector);
}

HeadRows head_rows(const Call& call, const char* port, const char* offset_attribute) {
  const Tensor& tensor = call[port];
  const int64_t bytes = dtype_bytes(tensor.dtype);
  return {tensor.as<uint8_t>() + call.attributes.integer(offset_attribute) * bytes,
          tensor.shape[-1] * bytes, static_cast<int32_t>(count_tokens(tensor.shape))};
}

}  // namespace thor_trt
