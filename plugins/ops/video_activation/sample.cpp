#include "core/check/sample.h"

namespace thor_trt {
namespace {

Sample describe(const Attributes& attributes, Purpose purpose) {
  const int64_t frames = 2, channels = 96, side = purpose == Purpose::kTime ? 240 : 18;
  const int64_t times = attributes.integer("time_factor");
  const std::string& kind = attributes.choice("residual");
  const Shape x{frames, side, side + 4, channels};
  const Shape residual =
      kind == "repeated"   ? Shape{frames / times, x[1] / 2, x[2] / 2, 2 * channels}
      : kind == "averaged" ? Shape{frames * times, 2 * x[1], 2 * x[2], channels / 2}
                           : x;
  return {{"x", x, Fill::normal(1)},
          {"residual", residual, Fill::normal(1)},
          {"gain", {channels}, Fill::normal(1, 10)},
          {"cache", {frames + 2, x[1], x[2], channels}, Fill::normal(1)},
          {"position", {1}, Fill::constant(7)}};
}

}  // namespace

const Samples& video_activation_samples() {
  static const Samples samples{
      describe,
      {"activation=norm_silu;has_cache=1", "residual=plain;activation=relu",
       "residual=repeated;time_factor=2;activation=norm;keeps_sums=1",
       "residual=averaged;time_factor=2", "residual=ring"}};
  return samples;
}

}  // namespace thor_trt
