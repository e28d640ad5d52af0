#include "core/check/sample.h"

#include <cmath>

#include "ops/video_conv/video_conv.h"

namespace thor_trt {
namespace {

using namespace video_conv;

// To check, a ring has seen one frame, so that part of its past counts as zero.
Sample describe(const Attributes& attributes, Purpose purpose) {
  const bool timed = purpose == Purpose::kTime;
  const Kernel kernel(attributes);
  const int64_t channels = attributes.integer("channels"), depth = timed ? channels : 40;
  const int64_t ring = attributes.integer("frames"), frames = ring ? ring : 2;
  const int64_t height = timed ? 240 : 38, width = timed ? 416 : 52;
  const auto scale = [&](int64_t size, Resample doubles, Resample halves) {
    return kernel.resample == doubles ? 2 * size : kernel.resample == halves ? size / 2 : size;
  };
  const auto sums = [&](int64_t more_slots) -> Shape {
    return {scale(frames, Resample::kDoubleRate, Resample::kHalfRate) + more_slots,
            scale(height, Resample::kDoubleSize, Resample::kHalfSize),
            scale(width, Resample::kDoubleSize, Resample::kHalfSize), channels};
  };
  const int64_t taps = kernel.time_taps * kernel.taps * kernel.taps;
  return {{"x", {ring ? ring + 2 : frames, height, width, depth}, Fill::normal(1)},
          {"weight",
           {kernel.phases * taps, ceil_div(depth, kGroup), round_up(channels, kGroup), kGroup},
           Fill::normal(1 / std::sqrt(static_cast<float>(taps * depth)))},
          {"bias", {kernel.phases, channels}, Fill::normal(0.5f)},
          {"x_position", {1}, Fill::constant(timed ? 5 : 1)},
          {"residual", sums(attributes.choice("residual") == "ring"), Fill::normal(0.5f)},
          {"gain", {channels}, Fill::normal(1, std::sqrt(static_cast<float>(channels)))},
          {"cache", sums(2), Fill::normal(1)},
          {"position", {1}, Fill::constant(3)}};
}

}  // namespace

// One case for each width of tile.
const Samples& video_conv_samples() {
  static const Samples samples{
      describe,
      {"channels=96;time_taps=3;frames=2;residual=plain;activation=norm_silu;keeps_sums=1;"
       "has_cache=1",
       "channels=24;resample=double_size", "channels=64;residual=ring;activation=relu",
       "channels=160;resample=half_size;activation=norm_silu",
       "channels=192;time_taps=3;taps=1;resample=double_rate",
       "channels=200;time_taps=3;taps=1;resample=half_rate;frames=2;activation=norm"}};
  return samples;
}

}  // namespace thor_trt
