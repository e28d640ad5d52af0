#include "layers/video_output.h"

#include "core/error.h"
#include "device/base/copy.h"

namespace thor_trt::video {
namespace {

Activation activation_of(const Attributes& attributes) {
  const std::string& name = attributes.choice("activation");
  if (name == "none") return Activation::kNone;
  if (name == "relu") return Activation::kRelu;
  return name == "norm" ? Activation::kNorm : Activation::kNormSilu;
}

}  // namespace

std::vector<AttributeSpec> with_output_attributes(std::vector<AttributeSpec> own) {
  own.push_back({"activation", "none", {"none", "relu", "norm", "norm_silu"}});
  own.push_back({"keeps_sums", 0});
  own.push_back({"has_cache", 0});
  return own;
}

Signature with_output_ports(std::vector<Port> inputs, const Attributes& attributes) {
  const bool has_cache = attributes.integer("has_cache");
  const std::string& residual = attributes.choice("residual");
  if (residual != "none") inputs.push_back({"residual", DType::kBFloat16});
  if (activation_of(attributes) >= Activation::kNorm) inputs.push_back({"gain", DType::kFloat32});
  if (has_cache) inputs.push_back({"cache", DType::kBFloat16});
  if (has_cache || residual == "ring") inputs.push_back({"position", DType::kInt32});
  std::vector<Port> outputs{{has_cache ? "next_cache" : "y", DType::kBFloat16}};
  if (attributes.integer("keeps_sums")) outputs.push_back({"sums", DType::kBFloat16});
  return {inputs, outputs};
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         const SymbolicShape& sums) {
  std::vector<SymbolicShape> shapes{attributes.integer("has_cache") ? inputs.end()[-2] : sums};
  if (attributes.integer("keeps_sums")) shapes.push_back(sums);
  return shapes;
}

void check_frames(const Call& call, const char* port) {
  const Shape& shape = call[port].shape;
  require(shape.rank == 4 && shape[0] <= kMaxFrames && shape[1] <= kMaxSide && shape[2] <= kMaxSide,
          port, " is ", shape, "; it must be [frames, height, width, channels], with up to ",
          kMaxFrames, " frames and sides of up to ", kMaxSide);
  require(shape[3] > 0 && shape[3] % kVector == 0 && shape[3] <= kMaxChannels, port, " is ", shape,
          "; its channels must be a multiple of ", kVector, ", up to ", kMaxChannels);
}

void check_ring(const Call& call, const char* port, const Shape& shape) {
  const Shape& ring = call[port].shape;
  require(ring.rank == 4 && ring[0] >= shape[0] && ring[0] <= kMaxFrames &&
              ring == Shape{ring[0], shape[1], shape[2], shape[3]},
          port, " is ", ring, "; it must be ", shape, ", or have more slots, up to ", kMaxFrames);
}

void check_output(const Call& call, const Shape& sums) {
  if (call.find("gain")) call.require_shape("gain", {sums[3]});
  if (call.find("cache")) check_ring(call, "cache", sums);
  if (call.find("position")) call.require_shape("position", {1});
}

Frames frames_of(const Call& call, const char* port, const char* position) {
  const Tensor* tensor = call.find(port);
  if (!tensor) return {};
  const auto size = [&](int axis) { return static_cast<int>(tensor->shape[axis]); };
  return {tensor->as<uint16_t>(), size(0), size(1), size(2), size(3), call.data<int32_t>(position)};
}

Output start_output(const Call& call, int frames, const Gpu& gpu, Stream stream) {
  const bool has_cache = call.find("cache");
  const Output out{
      frames_of(call, "residual", call.attributes.choice("residual") == "ring" ? "position" : ""),
      frames_of(call, "sums"),
      has_cache ? frames_of(call, "next_cache", "position") : frames_of(call, "y"),
      frames,
      activation_of(call.attributes),
      call.data<float>("gain")};
  if (has_cache) copy_unless_same(out.y.data, call["cache"].data, out.y.bytes(), gpu, stream);
  return out;
}

}  // namespace thor_trt::video
