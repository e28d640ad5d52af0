// One kernel does it all, unless a norm is wider than a tile or has no SiLU. Then a pass follows.
#include "layers/video_output.h"
#include "ops/video_conv/video_conv.h"

namespace thor_trt::video_conv {
namespace {

using Convolve = void(const Conv&, const Gpu&, Stream);

Conv start(const Call& call, const Gpu& gpu, Stream stream) {
  const Kernel kernel(call.attributes);
  const int frames = static_cast<int>(sums_shape(call)[0]);
  const video::Output out = video::start_output(call, frames, gpu, stream);
  const int zoom = 1 + (kernel.resample == Resample::kDoubleSize);
  const Shape& weight = call["weight"].shape;
  return {video::frames_of(call, "x", "x_position"),
          out,
          kernel,
          call.data<uint8_t>("weight"),
          call.data<float>("bias"),
          static_cast<int>(weight[1]),
          static_cast<int>(weight[2]),
          frames / (1 + (kernel.resample == Resample::kDoubleRate)),
          out.y.height / zoom,
          out.y.width / zoom};
}

template <Convolve kConvolve, int kWidestNorm>
void launch(const Call& call, const Gpu& gpu, Workspace&, Stream stream) {
  Conv conv = start(call, gpu, stream);
  if (conv.frames == 0) return;
  const video::Output out = conv.out;
  const bool fuses = out.activation == video::Activation::kNormSilu && conv.columns <= kWidestNorm;
  if (!out.gain || fuses) return kConvolve(conv, gpu, stream);
  const video::Frames sums = out.sums.data ? out.sums : out.y;
  conv.out = {out.residual, {}, sums, out.frames};
  kConvolve(conv, gpu, stream);
  video::activate({sums, {{}, {}, out.y, out.frames, out.activation, out.gain}}, gpu, stream);
}

template <Convolve kConvolve, int kWidestNorm>
Tactic tactic(int32_t number, const char* name, const char* (*refusal)(const Gpu&)) {
  return {number,
          name,
          refusal,
          [](const Attributes&) { return "bf16"; },
          [](const Call&, Workspace&) {},
          launch<kConvolve, kWidestNorm>,
          /*unproven=*/refusal == refuses_all_but_thor};
}

}  // namespace

std::vector<Tactic> tactics() {
  return {tactic<convolve_sm90, kWidestTile>(kSm90Tactic, "sm90", refuses_all_but_hopper),
          tactic<convolve_sm110, kWidestTile>(kSm110Tactic, "sm110", refuses_all_but_thor),
          tactic<convolve_portable, 0>(kPortableTactic, "portable", refuses_before_ampere)};
}

}  // namespace thor_trt::video_conv
