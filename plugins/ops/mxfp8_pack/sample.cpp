#include "layers/attention_sample.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  return sample_heads(attributes, purpose, 3);
}

}  // namespace

const Samples& mxfp8_pack_samples() {
  static const Samples samples{
      describe, {"heads=3;key_offset=384;value_offset=768", "heads=3;source=strided"}};
  return samples;
}

}  // namespace thor_trt
