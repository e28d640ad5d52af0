#include "core/check/sample.h"
#include "ops/gated_attention/kernels.h"

namespace thor_trt {
namespace {

// A prefill, or with two heads a decode step, after 77 tokens. With six heads the context is long
// enough to be split, and the scores are far enough apart for sums to be rescaled.
Sample describe(const Attributes& attributes, Purpose purpose) {
  using gated_attention::kWidth;
  const int64_t heads = attributes.integer("heads"), key_heads = attributes.integer("key_heads");
  const int64_t tokens = purpose == Purpose::kTime ? 2048 : heads == 2 ? 1 : 133;
  const int64_t position = heads == 6 ? 1500 : 77;
  const Shape cache{attributes.integer("has_slots") ? 3 : 1, key_heads, position + tokens + 23,
                    kWidth};
  return {{"x", {1, tokens, 2 * (heads + key_heads) * kWidth}, Fill::normal(1)},
          {"query_gain", {kWidth}, Fill::normal(0.25f, heads == 6 ? 4 : 1)},
          {"key_gain", {kWidth}, Fill::normal(0.25f, 1)},
          {"key_cache", cache, Fill::normal(1)},
          {"value_cache", cache, Fill::normal(1)},
          {"lengths", {1}, Fill::constant(tokens)},
          {"positions", {1}, Fill::constant(position)},
          {"slots", {1}, Fill::constant(1)}};
}

}  // namespace

const Samples& gated_attention_samples() {
  static const Samples samples{describe,
                               {"heads=16;key_heads=2", "heads=2;key_heads=1;has_slots=1",
                                "heads=6;key_heads=1;has_slots=1"}};
  return samples;
}

}  // namespace thor_trt
