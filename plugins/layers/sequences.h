// What the ops that carry a state from call to call ask of `x`, `lengths`, `positions` and
// `slots`.
#pragma once

#include "core/error.h"
#include "core/op.h"

namespace thor_trt {

constexpr int64_t kMaxSequences = 65535;  // The last axis of a grid.
constexpr int64_t kMaxSequenceTokens = 1 << 22;
constexpr int32_t kMaxSequenceHeads = 256;

inline void check_sequences(const Call& call) {
  const Shape& x = call["x"].shape;
  require(x.rank == 3 && x[1] > 0, "x is ", x, "; it must be [batch, at least 1 token, features]");
  require(x[0] <= kMaxSequences && x[1] <= kMaxSequenceTokens, "x is ", x,
          "; the most is a batch of ", kMaxSequences, " with ", kMaxSequenceTokens, " tokens each");
  call.require_shape("lengths", {x[0]});
  call.require_shape("positions", {x[0]});
  if (call.find("slots")) call.require_shape("slots", {x[0]});
}

// Ends the inputs with `slots`, if the attribute asks for it.
inline Signature with_slots(Signature signature, const Attributes& attributes) {
  const int32_t has_slots = attributes.integer("has_slots");
  require(has_slots == 0 || has_slots == 1, "has_slots is ", has_slots, "; it must be 0 or 1");
  if (has_slots) signature.inputs.push_back({"slots", DType::kInt32});
  return signature;
}

// What the first axis of every state must be: the batch, or with `slots` that of `state`.
inline int64_t pool_size(const Call& call, const char* state) {
  if (!call.find("slots")) return call["x"].shape[0];
  const Shape& shape = call[state].shape;
  require(shape.rank > 0 && shape[0] >= 1 && shape[0] <= kMaxSequences, state, " is ", shape,
          "; its first axis must be a pool of 1 to ", kMaxSequences, " slots");
  return shape[0];
}

// The attribute `many` counts heads that share `key_heads` in equal groups.
inline void check_head_groups(const Attributes& attributes, const char* many) {
  const int32_t heads = attributes.integer(many), key_heads = attributes.integer("key_heads");
  require(heads >= 1 && heads <= kMaxSequenceHeads, many, " is ", heads, "; it must be 1 to ",
          kMaxSequenceHeads);
  require(key_heads >= 1 && heads % key_heads == 0, "key_heads is ", key_heads, "; it must divide ",
          many, ", which is ", heads);
}

}  // namespace thor_trt
