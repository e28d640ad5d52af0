#include "core/check/sample.h"
#include "ops/gated_delta_net/kernels.h"

namespace thor_trt {
namespace {

// A prefill, or with two heads a decode step and its drafts, after 77 tokens.
Sample describe(const Attributes& attributes, Purpose purpose) {
  using gated_delta_net::kHistory, gated_delta_net::kTaps, gated_delta_net::kWidth;
  const int64_t heads = attributes.integer("value_heads");
  const int64_t conv_width = (2 * attributes.integer("key_heads") + heads) * kWidth;
  const int64_t drafts = attributes.integer("max_drafts");
  const int64_t tokens = purpose == Purpose::kTime ? 2048 : heads == 2 ? 1 + drafts : 133;
  const int64_t pool = attributes.integer("has_slots") ? 3 : 1;
  return {{"x", {1, tokens, conv_width + heads * kWidth}, Fill::normal(1)},
          {"gates", {1, tokens, attributes.integer("gates_offset") + 2 * heads}, Fill::normal(1)},
          {"conv_weight", {conv_width, kTaps}, Fill::normal(0.5f)},
          {"a_log", {heads}, Fill::uniform(-4, 0)},
          {"dt_bias", {heads}, Fill::normal(0.5f)},
          {"norm_gain", {kWidth}, Fill::normal(0.25f, 1)},
          {"conv_state", {pool, kHistory + drafts, conv_width}, Fill::normal(1)},
          {"state", {pool, heads, kWidth, kWidth}, Fill::normal(0.1f)},
          {"lengths", {1}, Fill::constant(tokens)},
          {"positions", {1}, Fill::constant(77)},
          {"slots", {1}, Fill::constant(1)},
          // As a position and a count, these make one draft accepted.
          {"records", {pool, heads, 1 + 2 * drafts, kWidth}, Fill::uniform(1, 1.01f)}};
}

}  // namespace

const Samples& gated_delta_net_samples() {
  static const Samples samples{
      describe,
      {"key_heads=16;value_heads=32", "key_heads=1;value_heads=2;has_slots=1",
       "key_heads=1;value_heads=2;has_slots=1;max_drafts=3"}};
  return samples;
}

}  // namespace thor_trt
