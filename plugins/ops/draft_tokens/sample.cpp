#include "core/check/sample.h"

namespace thor_trt {
namespace {

// So few ids that the last tokens have come before.
Sample describe(const Attributes& attributes, Purpose purpose) {
  const int64_t capacity = purpose == Purpose::kTime ? 32768 : 1500;
  return {{"history", {3, capacity}, Fill::uniform(0, 3)},
          {"positions", {1}, Fill::constant(capacity - 40)},
          {"slots", {1}, Fill::constant(1)},
          {"status", {1}, Fill::constant(1)},
          {"ends", {1}, Fill::constant(capacity)},
          {"guesses", {1 + attributes.integer("drafts"), 1}, Fill::uniform(0, 999)}};
}

}  // namespace

const Samples& draft_tokens_samples() {
  static const Samples samples{describe, {"drafts=3", "drafts=2;source=given"}};
  return samples;
}

}  // namespace thor_trt
