#include "layers/attention_sample.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  Sample sample = sample_heads(attributes, purpose, 4);
  const int64_t tokens = count_tokens(sample[0].shape);
  sample.push_back(
      {"source_index", {round_up(tokens, kTileTokens)}, Fill::uniform(-1, tokens - 1)});
  return sample;
}

}  // namespace

const Samples& vsa64_tile_samples() {
  static const Samples samples{
      describe,
      {"heads=3;key_offset=384;value_offset=768;has_gate=1;gate_offset=1152",
       "heads=3;source=strided"}};
  return samples;
}

}  // namespace thor_trt
