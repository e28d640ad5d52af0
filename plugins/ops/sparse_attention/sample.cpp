#include "layers/attention_sample.h"

namespace thor_trt {
namespace {

// It is sparse where the choice of blocks can be compared too.
Sample describe(const Attributes& attributes, Purpose purpose) {
  const Shape x = sample_grid(purpose, fused_features(attributes, 3));
  Sample sample{{"x", x, Fill::normal(1)},
                {"context", {x[0], 333, x[-1]}, Fill::normal(1)},
                {"kept_blocks", {1}, Fill::constant(attributes.integer("output_blocks") ? 3 : 0)}};
  add_gains(sample, attributes, /*sharp=*/true);
  return sample;
}

}  // namespace

const Samples& sparse_attention_samples() {
  static const Samples samples{
      describe,
      {"heads=3;key_offset=384;value_offset=768",
       "heads=3;key_offset=384;value_offset=768;output_blocks=1",
       "heads=3;key_offset=384;value_offset=768;output_blocks=1;query_block=128",
       "heads=5;key_offset=640;value_offset=1280;output_blocks=1;query_block=128",
       "heads=3;key_offset=384;value_offset=768;precision=bf16",
       "heads=3;key_offset=384;value_offset=768;precision=bf16;output_blocks=1;query_block=128",
       "heads=3;mode=cross;value_offset=384", "heads=5;mode=cross;value_offset=640",
       "heads=3;mode=cross;value_offset=384;precision=bf16"}};
  return samples;
}

}  // namespace thor_trt
