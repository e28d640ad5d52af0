// The pool of each sequence's tokens, which the ops at the two ends of a step share.
#pragma once

#include "core/error.h"
#include "core/op.h"

namespace thor_trt {

constexpr int32_t kMaxStepSequences = 1024;
constexpr int32_t kMaxStepTokens = 32;
constexpr int32_t kMaxHistory = 1 << 23;

struct TokenHistory {
  int32_t batch, pool, capacity;
  const int32_t *tokens, *slots, *positions;

  constexpr bool holds(int sequence) const {
    return slots[sequence] >= 0 && slots[sequence] < pool && positions[sequence] >= 0 &&
           positions[sequence] < capacity;
  }
  constexpr int64_t start_of(int sequence) const { return int64_t{slots[sequence]} * capacity; }
};

// Gives the batch.
inline int64_t check_history(const Call& call) {
  const Shape &history = call["history"].shape, &positions = call["positions"].shape;
  require(positions.rank == 1 && positions[0] <= kMaxStepSequences, "positions is ", positions,
          "; it must be [up to ", kMaxStepSequences, " sequences]");
  require(positions[0] >= 1, "positions is empty; a step needs at least 1 token");
  require(history.rank == 2 && history[0] >= 1 && history[0] <= INT32_MAX && history[1] >= 1 &&
              history[1] <= kMaxHistory && history[1] % 4 == 0,
          "history is ", history, "; it must be [slots, a multiple of 4 up to ", kMaxHistory, "]");
  call.require_shape("slots", positions);
  call.require_shape("ends", positions);
  return positions[0];
}

inline TokenHistory describe_history(const Call& call) {
  const Shape& history = call["history"].shape;
  return {static_cast<int32_t>(call["positions"].shape[0]),
          static_cast<int32_t>(history[0]),
          static_cast<int32_t>(history[1]),
          call.data<int32_t>("history"),
          call.data<int32_t>("slots"),
          call.data<int32_t>("positions")};
}

}  // namespace thor_trt
