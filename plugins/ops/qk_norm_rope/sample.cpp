#include "layers/attention_sample.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  Sample sample{{"x", sample_grid(purpose, fused_features(attributes, 2)), Fill::normal(1)}};
  add_gains(sample, attributes);
  return sample;
}

}  // namespace

const Samples& qk_norm_rope_samples() {
  static const Samples samples{describe, {"heads=3;key_offset=384"}};
  return samples;
}

}  // namespace thor_trt
