// The attributes, shape rules and checks that ops on heads of 128 share.
#pragma once

#include "core/op.h"
#include "device/attention/attention.h"

namespace thor_trt {

// The product of the axes between batch and features.
Dim count_tokens(const SymbolicShape& shape, ShapeAlgebra& algebra);
int64_t count_tokens(const Shape& shape);

inline int64_t head_features(const Attributes& attributes) {
  return int64_t{attributes.integer("heads")} * kHeadWidth;
}

inline bool is_cross(const Attributes& attributes) { return attributes.choice("mode") == "cross"; }

// The tensor that holds K and V.
inline const char* key_source(const Attributes& attributes) {
  return is_cross(attributes) ? "context" : "x";
}

// Checks `x` and `context` in cross-attention, or else `x` and `kept_blocks`, but not their widths.
void check_mode(const Call& call);

void check_heads(const Attributes& attributes);
void check_norm_and_rope_attributes(const Attributes& attributes);
void check_query_block(const Attributes& attributes);
void check_gains(const Call& call);
void require_grid(const Call& call, const char* port);

// All heads must lie inside the rows of `port`, from the column that `offset_attribute` names.
void check_head_columns(const Call& call, const char* port, const char* offset_attribute);
HeadRows head_rows(const Call& call, const char* port, const char* offset_attribute);
HeadRows head_rows(const Tensor& tensor, int64_t first_column);

// The same two for a strided [batch, tokens, heads, 128] input, which must be shaped as `model` is.
void check_strided_heads(const Call& call, const char* port, const char* model);
HeadRows strided_head_rows(const Tensor& tensor);

void check_token_counts(const char* port, const Shape& shape, int64_t tokens);
TokenGrid token_grid(const Shape& shape);

// `like`'s shape with heads * 128 features.
SymbolicShape joined_heads(SymbolicShape like, const Attributes& attributes, ShapeAlgebra& algebra);
Dim count_vsa_tiles(const SymbolicShape& shape, ShapeAlgebra& algebra);

}  // namespace thor_trt
