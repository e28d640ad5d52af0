#include "layers/linear_sample.h"
#include "ops/fp8_dual_gemm/fp8_dual_gemm.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  const Format format = fp8_dual_gemm::weight_format(attributes);
  const bool small = purpose == Purpose::kCheck;
  // Some of Thor's ten pairs of SMs get three tiles, and so use tensor memory again.
  const int64_t inputs = !small                     ? 2048
                         : format == Format::kNvfp4 ? 1344
                                                    : 1104,
                outputs = small ? 648 : 6144;
  Sample sample{{"x", sample_tokens(purpose, inputs), Fill::normal(1, 0.25f)},
                {"norm_weight", {inputs}, Fill::normal(0.25f, 1)},
                {"input_bound", {1}, Fill::constant(4)},
                {"output_scale", {1}, Fill::constant(0.05f)}};
  add_layer(sample, fp8_dual_gemm::kGatePorts, format, outputs, inputs, 3);
  add_layer(sample, fp8_dual_gemm::kUpPorts, format, outputs, inputs, 1);
  return sample;
}

}  // namespace

const Samples& fp8_dual_gemm_samples() {
  static const Samples samples{
      describe,
      {"norm=rms", "activation=gelu;has_bias=1;output_format=fp8;shards=2",
       "activation=gelu;has_input_bound=1", "output_format=fp8", "weight_format=nvfp4;norm=rms",
       "weight_format=nvfp4;has_input_bound=1;shards=2"}};
  return samples;
}

}  // namespace thor_trt
