#include "core/error.h"
#include "layers/video_output.h"

namespace thor_trt {
namespace {

using video::Shortcut;

Shortcut shortcut_of(const Attributes& attributes) {
  const std::string& name = attributes.choice("residual");
  if (name == "repeated") return Shortcut::kRepeat;
  return name == "averaged" ? Shortcut::kAverage : Shortcut::kSame;
}

Signature signature(const Attributes& attributes) {
  const int times = attributes.integer("time_factor");
  require(times == 1 || times == 2, "time_factor must be 1 or 2");
  return video::with_output_ports({{"x", DType::kBFloat16}}, attributes);
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs, ShapeAlgebra&) {
  return video::output_shapes(attributes, inputs, inputs[0]);
}

// `small` has a pixel for each block of `large`, whose first frames may be missing.
bool is_resampled(const Shape& small, const Shape& large, int times, int step) {
  return small[0] == ceil_div(large[0], times) && small[1] * step == large[1] &&
         small[2] * step == large[2] && large[3] * times * step * step % small[3] == 0;
}

void check(const Call& call) {
  video::check_frames(call, "x");
  const Shape& x = call["x"].shape;
  video::check_output(call, x);
  if (!call.find("residual")) return;
  const Shortcut shortcut = shortcut_of(call.attributes);
  if (call.attributes.choice("residual") == "ring") return video::check_ring(call, "residual", x);
  if (shortcut == Shortcut::kSame) return call.require_shape("residual", x);
  video::check_frames(call, "residual");
  const Shape& from = call["residual"].shape;
  const int times = call.attributes.integer("time_factor");
  require(shortcut == Shortcut::kRepeat
              ? is_resampled(from, x, times, 2)
              : is_resampled(x, from, times, 2) || is_resampled(x, from, times, 1),
          "residual is ", from, ", which cannot be ", call.attributes.choice("residual"), " to ", x,
          " with a time_factor of ", times);
}

void launch(const Call& call, const Gpu& gpu, Workspace&, Stream stream) {
  const video::Frames x = video::frames_of(call, "x");
  const video::Output out = video::start_output(call, x.slots, gpu, stream);
  if (x.slots == 0) return;
  video::activate({x, out, shortcut_of(call.attributes), call.attributes.integer("time_factor")},
                  gpu, stream);
}

}  // namespace

const Op& video_activation_op() {
  const Tactic portable{kPortableTactic,
                        "portable",
                        refuses_before_ampere,
                        [](const Attributes&) { return "bf16"; },
                        [](const Call&, Workspace&) {},
                        launch};
  static const Op op{"VideoActivation",
                     video::with_output_attributes(
                         {{"residual", "none", {"none", "plain", "ring", "repeated", "averaged"}},
                          {"time_factor", 1}}),
                     signature,
                     output_shapes,
                     check,
                     {portable}};
  return op;
}

}  // namespace thor_trt
