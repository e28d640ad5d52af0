#include "layers/linear_sample.h"
#include "ops/nvfp4_split_n_ffn/nvfp4_split_n_ffn.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  const bool small = purpose == Purpose::kCheck;
  const int64_t width = small ? 576 : 5120, hidden = small ? 1344 : 13824;
  const Shape x = sample_tokens(purpose, width);
  Sample sample{{"x", x, Fill::normal(0.5f, 0.125f)},
                {"hidden_bound", {2}, Fill::constant(1.5f)},
                {"input_bound", {1}, Fill::constant(8)}};
  add_layer(sample, nvfp4_split_n_ffn::kUp, Format::kNvfp4, hidden, width, 1, 0.5f);
  add_layer(sample, nvfp4_split_n_ffn::kDown, Format::kNvfp4, width, hidden, 1);
  add_modulation(sample, attributes, x, width);
  add_lora(sample, purpose, {nvfp4_split_n_ffn::kUp, nvfp4_split_n_ffn::kDown}, 1, hidden);
  return sample;
}

}  // namespace

const Samples& nvfp4_split_n_ffn_samples() {
  static const Samples samples{
      describe, {"", "has_input_bound=1;shards=2;has_lora=1"}, "x", /*error_gain=*/1.5f};
  return samples;
}

}  // namespace thor_trt
