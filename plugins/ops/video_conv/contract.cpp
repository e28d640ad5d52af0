#include <algorithm>

#include "core/error.h"
#include "layers/video_output.h"
#include "ops/video_conv/video_conv.h"

namespace thor_trt {
namespace video_conv {
namespace {

constexpr int kMaxTimeTaps = 3;

Resample resample_of(const std::string& name) {
  if (name == "double_size") return Resample::kDoubleSize;
  if (name == "half_size") return Resample::kHalfSize;
  if (name == "double_rate") return Resample::kDoubleRate;
  return name == "half_rate" ? Resample::kHalfRate : Resample::kNone;
}

Signature signature(const Attributes& attributes) {
  const int channels = attributes.integer("channels"), frames = attributes.integer("frames");
  const int taps = attributes.integer("taps");
  const Kernel kernel(attributes);
  require(channels > 0 && channels % video::kVector == 0 && channels <= video::kMaxChannels,
          "channels must be a multiple of ", video::kVector, ", up to ", video::kMaxChannels);
  require(frames >= 0 && frames <= video::kMaxFrames, "frames must be 0 to ", video::kMaxFrames);
  require(kernel.time_taps >= 1 && kernel.time_taps <= kMaxTimeTaps, "time_taps must be 1 to ",
          kMaxTimeTaps);
  const bool resizes =
      kernel.resample == Resample::kDoubleSize || kernel.resample == Resample::kHalfSize;
  require(taps == 3 || (taps == 1 && !resizes), "taps must be 3, or 1 if the size stays");
  std::vector<Port> inputs{
      {"x", DType::kBFloat16}, {"weight", DType::kBFloat16}, {"bias", DType::kFloat32}};
  if (frames) inputs.push_back({"x_position", DType::kInt32});
  return video::with_output_ports(inputs, attributes);
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  SymbolicShape sums = inputs[0];
  require(sums.size() == 4, "x must be [frames, height, width, channels]");
  const Resample resample = Kernel(attributes).resample;
  const auto scale = [&](Dim& size, Resample doubles, Resample halves) {
    if (resample == doubles) size = algebra.product(size, algebra.constant(2));
    if (resample == halves) size = algebra.ceil_div(size, algebra.constant(2));
  };
  if (const int frames = attributes.integer("frames")) sums[0] = algebra.constant(frames);
  scale(sums[0], Resample::kDoubleRate, Resample::kHalfRate);
  for (int side : {1, 2}) scale(sums[side], Resample::kDoubleSize, Resample::kHalfSize);
  sums[3] = algebra.constant(attributes.integer("channels"));
  return video::output_shapes(attributes, inputs, sums);
}

void check(const Call& call) {
  video::check_frames(call, "x");
  const Kernel kernel(call.attributes);
  const Shape &x = call["x"].shape, sums = sums_shape(call);
  const int frames = call.attributes.integer("frames");
  require((frames ? frames : x[0]) % kernel.time_stride == 0,
          "half_rate needs an even number of frames");
  if (frames) {
    const int past = std::max(kernel.time_taps - kernel.time_stride, 0);
    video::check_ring(call, "x", {frames + past, x[1], x[2], x[3]});
    call.require_shape("x_position", {1});
  }
  call.require_shape("weight", {kernel.phases * kernel.time_taps * kernel.taps * kernel.taps,
                                ceil_div(x[3], kGroup), round_up(sums[3], kGroup), kGroup});
  call.require_shape("bias", {kernel.phases, sums[3]});
  video::check_output(call, sums);
  const std::string& residual = call.attributes.choice("residual");
  if (residual == "plain") call.require_shape("residual", sums);
  if (residual == "ring") video::check_ring(call, "residual", sums);
}

}  // namespace

Kernel::Kernel(const Attributes& attributes)
    : resample(resample_of(attributes.choice("resample"))),
      time_taps(attributes.integer("time_taps")),
      taps(resample == Resample::kDoubleSize ? 2 : attributes.integer("taps")),
      phases(resample == Resample::kDoubleSize ? 4 : 1 + (resample == Resample::kDoubleRate)),
      time_stride(1 + (resample == Resample::kHalfRate)) {}

Shape sums_shape(const Call& call) {
  const Resample resample = Kernel(call.attributes).resample;
  const auto scale = [&](int64_t size, Resample doubles, Resample halves) {
    return resample == doubles ? 2 * size : resample == halves ? ceil_div(size, 2) : size;
  };
  const Shape& x = call["x"].shape;
  const int frames = call.attributes.integer("frames");
  return {scale(frames ? frames : x[0], Resample::kDoubleRate, Resample::kHalfRate),
          scale(x[1], Resample::kDoubleSize, Resample::kHalfSize),
          scale(x[2], Resample::kDoubleSize, Resample::kHalfSize),
          call.attributes.integer("channels")};
}

}  // namespace video_conv

const Op& video_conv_op() {
  static const Op op{
      "VideoConv",
      video::with_output_attributes(
          {{"channels", 8},
           {"time_taps", 1},
           {"taps", 3},
           {"resample", "none", {"none", "double_size", "half_size", "double_rate", "half_rate"}},
           {"frames", 0},
           {"residual", "none", {"none", "plain", "ring"}}}),
      video_conv::signature,
      video_conv::output_shapes,
      video_conv::check,
      video_conv::tactics(),
  };
  return op;
}

}  // namespace thor_trt
