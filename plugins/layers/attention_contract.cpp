#include "layers/attention_contract.h"

#include "core/error.h"

namespace thor_trt {
namespace {

constexpr int64_t kMaxTokens = int64_t{kMaxKeyBlocks} * kKeyBlock;
constexpr int64_t kMaxBatch = 1023;  // Times the heads, it fits any axis of a grid.
constexpr int64_t kVector = 8;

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

void check_mode(const Call& call) {
  const Shape& x = call["x"].shape;
  if (is_cross(call.attributes)) {
    const Shape& context = call["context"].shape;
    require(context.rank == 3 && context[0] == x[0] && context[1] > 0, "context is ", context,
            "; it must be [", x[0], ", at least 1 token, features]");
  } else {
    require_grid(call, "x");
    call.require_shape("kept_blocks", {1});
  }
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

void check_query_block(const Attributes& attributes) {
  const int32_t queries = attributes.integer("query_block");
  require(queries == kQuerySpan / 2 || queries == kQuerySpan, "query_block is ", queries,
          "; it must be ", kQuerySpan / 2, " or ", kQuerySpan);
}

void check_gains(const Call& call) {
  call.require_shape("query_gain", {head_features(call.attributes)});
  call.require_shape("key_gain", {head_features(call.attributes)});
}

void require_grid(const Call& call, const char* port) {
  const Shape& shape = call[port].shape;
  require(shape.rank == 5, port, " is ", shape,
          "; it must be [batch, frames, height, width, features]");
}

void check_head_columns(const Call& call, const char* port, const char* offset_attribute) {
  const Shape& shape = call[port].shape;
  require(shape.rank >= 3, port, " is ", shape, "; it needs batch, token and feature axes");
  check_token_counts(port, shape, count_tokens(shape));
  const int64_t offset = call.attributes.integer(offset_attribute);
  require(offset >= 0 && offset + head_features(call.attributes) <= shape[-1], port, " has ",
          shape[-1], " features, too few for ", head_features(call.attributes), " from ",
          offset_attribute, " ", offset);
  require(offset % kVector == 0 && shape[-1] % kVector == 0, offset_attribute,
          " and the features of ", port, " must be multiples of ", kVector);
}

HeadRows head_rows(const Call& call, const char* port, const char* offset_attribute) {
  return head_rows(call[port], call.attributes.integer(offset_attribute));
}

HeadRows head_rows(const Tensor& tensor, int64_t first_column) {
  const int64_t bytes = dtype_bytes(tensor.dtype);
  const int64_t tokens = count_tokens(tensor.shape), row_bytes = tensor.shape[-1] * bytes;
  return {tensor.as<uint8_t>() + first_column * bytes,
          static_cast<int32_t>(tokens),
          tokens * row_bytes,
          row_bytes,
          kHeadWidth * bytes,
          bytes};
}

void check_strided_heads(const Call& call, const char* port, const char* model) {
  const Shape& shape = call[model].shape;
  require(shape.rank == 4, model, " is ", shape, "; it must be [batch, tokens, heads, 128]");
  check_token_counts(model, shape, shape[1]);
  call.require_shape(port, {shape[0], shape[1], call.attributes.integer("heads"), kHeadWidth});
}

HeadRows strided_head_rows(const Tensor& tensor) {
  // The stride of an axis of one means nothing, and must not cost the fast kernel.
  const auto bytes = [&](int axis) {
    return tensor.shape[axis] == 1 ? 0 : tensor.stride(axis) * dtype_bytes(tensor.dtype);
  };
  return {tensor.as<uint8_t>(),
          static_cast<int32_t>(tensor.shape[1]),
          bytes(0),
          bytes(1),
          bytes(2),
          bytes(3)};
}

void check_token_counts(const char* port, const Shape& shape, int64_t tokens) {
  require(shape[0] <= kMaxBatch && tokens <= kMaxTokens, port, " is ", shape,
          "; the most is a batch of ", kMaxBatch, " with ", kMaxTokens, " tokens each");
}

TokenGrid token_grid(const Shape& shape) {
  if (count_tokens(shape) == 0) return {};  // Its other sizes are not bounded.
  return {static_cast<int32_t>(shape[1]), static_cast<int32_t>(shape[2]),
          static_cast<int32_t>(shape[3])};
}

SymbolicShape joined_heads(SymbolicShape like, const Attributes& attributes,
                           ShapeAlgebra& algebra) {
  like.back() = algebra.constant(attributes.integer("heads") * kHeadWidth);
  return like;
}

Dim count_vsa_tiles(const SymbolicShape& shape, ShapeAlgebra& algebra) {
  SymbolicShape tiles = shape;
  for (Dim& size : tiles) size = algebra.ceil_div(size, algebra.constant(TokenGrid::kEdge));
  return count_tokens(tiles, algebra);
}

}  // namespace thor_trt
