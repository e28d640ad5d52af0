#include "device/packing/mxfp8.h"
#include "layers/attention_sample.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  const Shape like = sample_grid(purpose, 8);
  const int64_t batch = like[0], heads = attributes.integer("heads");
  const int64_t tokens = count_tokens(like), padded = round_up(tokens, kMxTokens);
  // Sizes of 16 to 240, times 2^-7 or 2^-6.
  const Fill payload = Fill::signed_codes(0x58, 0x77), scales = Fill::uniform(120, 121);
  const auto clear_padding = [=](Bytes& bytes) {
    for (int64_t head = 0; head < batch * heads; ++head) {
      std::fill_n(bytes.begin() + (head * padded + tokens) * kHeadWidth,
                  (padded - tokens) * kHeadWidth, 0);
    }
  };
  Sample sample{{"like", like, Fill::constant(0)},
                {"value", {batch, heads, tokens, kHeadWidth}, payload},
                {"value_scales", {batch, heads, padded / kMxBlock, kHeadWidth}, scales}};
  for (int i = 0; i < kMxValue; ++i) {
    sample.push_back(
        {kMxPayloadPorts[i], {batch, heads, padded, kHeadWidth}, payload, clear_padding});
    sample.push_back({kMxScalePorts[i], {batch, heads, padded, kHeadWidth / kMxBlock}, scales});
  }
  return sample;
}

}  // namespace

const Samples& mxfp8_attention_samples() {
  static const Samples samples{describe, {"heads=3"}};
  return samples;
}

}  // namespace thor_trt
