// The attributes, shape rules and checks that ops on heads of 128 share.
#pragma once

#include "core/op.h"
#include "device/attention.h"

namespace thor_trt {

// The product of the axes between batch and features.
Dim count_tokens(const SymbolicShape& shape, ShapeAlgebra& algebra);
int64_t count_tokens(const Shape& shape);

void check_heads(const Attributes& attributes);
void check_norm_and_rope_attributes(const Attributes& attributes);
void check_gains(const Call& call);
void require_grid(const Call& call, const char* port);

// All heads must lie inside the rows of `port`, from the column that `offset_attribute` names.
void check_head_columns(const Call& call, const char* port, const char* offset_attribute);
HeadRows head_rows(const Call& call, const char* port, const char* offset_attribute);

}  // namespace thor_trt
