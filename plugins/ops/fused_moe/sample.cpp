#include "layers/linear_sample.h"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt {
namespace {

// An expert gets a few tiles of rows. The shared one is weak, so that it hides no other's error.
Sample describe(const Attributes& attributes, Purpose purpose) {
  using fused_moe::kRoutedPorts, fused_moe::kSharedPorts;
  const bool small = purpose == Purpose::kCheck;
  const int64_t width = small ? 640 : 2048, hidden = small ? 384 : 512;
  const int64_t experts = small ? attributes.integer("top_k") + 4 : 128;
  const Fill router = Fill::normal(0.5f / std::sqrt(static_cast<float>(width)));
  Sample sample{{"x", {1, small ? 453 : 2048, width}, Fill::normal(0.125f)},
                {"norm_weight", {width}, Fill::normal(0.25f, 1)},
                {"router", {experts, width}, router},
                {"shared_router", {1, width}, router}};
  const auto add = [&](const fused_moe::ExpertPorts& ports, int64_t count, float size) {
    const Format format = format_named(attributes.choice(ports.format));
    add_layer(sample, ports.gate_up, format, 2 * count * hidden, width, 2 * count, 0.7f);
    add_layer(sample, ports.down, format, count * width, hidden, count, size);
  };
  add(kRoutedPorts, experts, 1);
  add(kSharedPorts, 1, 0.25f);
  return sample;
}

}  // namespace

const Samples& fused_moe_samples() {
  static const Samples samples{
      describe,
      {"top_k=10", "top_k=2", "top_k=2;expert_format=fp8;shared_format=fp8;renormalise=0",
       "top_k=2;expert_format=bf16;shared_format=bf16"},
      "x",
      /*error_gain=*/1.8f};
  return samples;
}

}  // namespace thor_trt
