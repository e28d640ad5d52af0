#include "layers/attention_sample.h"
#include "layers/linear_sample.h"
#include "ops/projected_attention/projected_attention.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  const int64_t features = head_features(attributes);
  const int64_t width = purpose == Purpose::kCheck ? 576 : 5120;
  const Shape x = sample_grid(purpose, is_cross(attributes) ? width : 3 * features);
  Sample sample{{"x", x, Fill::normal(is_cross(attributes) ? 0.25f : 1)},
                {"residual", sample_grid(purpose, width), Fill::normal(0.25f)},
                {"norm_weight", {width}, Fill::normal(0.25f, 1)},
                {"norm_bias", {width}, Fill::normal(0.25f)},
                {"query_bound", {2}, Fill::constant(2.5f)},
                {"context", {x[0], 333, 2 * features}, Fill::normal(1)},
                {"kept_blocks", {1}, Fill::constant(0)},
                {"input_bound", {1}, Fill::constant(8)},
                {"attended_bound", {1}, Fill::constant(4)}};
  add_gains(sample, attributes);
  add_layer(sample, projected_attention::kQuery, Format::kNvfp4, features, width, 1);
  // Attention's averages are small.
  add_layer(sample, projected_attention::kOut, Format::kNvfp4, width, features, 1, /*size=*/8);
  add_modulation(sample, attributes.integer("gate_row"), x, width);
  add_lora(sample, purpose, {projected_attention::kQuery, projected_attention::kOut}, 1,
           std::max(width, features));
  return sample;
}

}  // namespace

const Samples& projected_attention_samples() {
  static const Samples samples{
      describe,
      {"heads=3", "heads=3;mode=cross",
       "heads=3;mode=cross;has_input_bound=1;has_attended_bound=1;shards=2;has_lora=1"},
      "residual",
      /*error_gain=*/2};
  return samples;
}

}  // namespace thor_trt
