#include "layers/linear.h"

#include <algorithm>

namespace thor_trt {
namespace {

// Between two uses of a weight, the activations and outputs of one wave of tiles pass through the
// rest of the cache. Thor's wave is ten tiles; a larger GPU's is several times that.
int64_t shard_bytes(const Gpu& gpu) { return gpu.l2_bytes / (gpu.capability == 110 ? 2 : 3); }

}  // namespace

const char* GemmCore::arithmetic(Format weight) const {
  if (weight == Format::kNvfp4) return widens_nvfp4 ? "w4a8" : "w4a4";
  return weight == Format::kE4m3 ? "w8a8" : "bf16";
}

Matrix take_matrix(Workspace& workspace, Format format, int64_t rows, int64_t columns) {
  Matrix matrix{format, rows, static_cast<int32_t>(columns)};
  matrix.data = workspace.take(rows * matrix.row_bytes());
  if (format == Format::kNvfp4) matrix.block_scales = workspace.take(matrix.block_scale_bytes());
  return matrix;
}

Matrix bf16_matrix(const Tensor& tensor) {
  return {Format::kBf16, tensor.shape.rows(), static_cast<int32_t>(tensor.shape[-1]),
          tensor.as<uint8_t>()};
}

ModulationRow modulation_row(const Call& call, const char* row_attribute) {
  const Shape& shape = call["modulation"].shape;
  const int64_t offset = call.attributes.integer(row_attribute) * shape[3];
  return {call.data<float>("modulation_table") + offset,
          call.data<float>("modulation") + (shape[2] == 1 ? 0 : offset), shape[2] * shape[3],
          call["x"].shape.rows() / (shape[0] * shape[1])};
}

LayerNorm modulated_norm(const Call& call) {
  LayerNorm norm;
  norm.kind = LayerNorm::Kind::kModulated;
  norm.epsilon = call.attributes.real("epsilon");
  norm.scale = modulation_row(call, "scale_row");
  norm.shift = modulation_row(call, "shift_row");
  return norm;
}

LayerNorm affine_norm(const Call& call) {
  LayerNorm norm;
  norm.kind = LayerNorm::Kind::kAffine;
  norm.epsilon = call.attributes.real("epsilon");
  norm.weight = call.data<float>("norm_weight");
  norm.bias = call.data<float>("norm_bias");
  return norm;
}

LayerNorm rms_norm(const Call& call) {
  LayerNorm norm;
  norm.kind = LayerNorm::Kind::kRms;
  norm.epsilon = call.attributes.real("epsilon");
  norm.weight = call.data<float>("norm_weight");
  return norm;
}

Projection projection(const Call& call, const WeightPorts& ports, Format format) {
  const Shape& shape = call[ports.weight].shape;
  const auto columns = static_cast<int32_t>(shape[1] * (format == Format::kNvfp4 ? 2 : 1));
  Projection result;
  result.weight = {format, shape[0], columns, call.data<uint8_t>(ports.weight),
                   call.data<uint8_t>(ports.block_scales)};
  if (const Tensor* scales = call.find(ports.global_scales)) {
    result.global_scales = scales->as<float>();
    result.rows_per_scale = static_cast<int32_t>(shape[0] / scales->shape[0]);
  }
  result.bias = call.data<uint8_t>(ports.bias);
  return result;
}

int32_t shards_for(int64_t outputs, int64_t bytes_per_output, const Gpu& gpu) {
  const int64_t tiles = std::max<int64_t>(1, shard_bytes(gpu) / (kWidestTile * bytes_per_output));
  return static_cast<int32_t>(ceil_div(outputs, tiles * kWidestTile));
}

Layer::Layer(const GemmCore& core, const Call& call, const WeightPorts& ports, Format format,
             Workspace& workspace)
    : core(core) {
  const Projection stored = projection(call, ports, format);
  gemm.b = stored_weight = stored.weight;
  if (core.operand_format(format) != format) {
    gemm.b = take_matrix(workspace, Format::kE4m3, stored_weight.rows, stored_weight.columns);
    gemm.epilogue.factor = kWidenedUnit;
  }
  gemm.epilogue.global_scales = stored.global_scales;
  gemm.epilogue.columns_per_scale = stored.rows_per_scale;
  gemm.epilogue.bias = stored.bias;
  gemm.shards = call.attributes.integer("shards");
  if (const Tensor* entries = call.find(ports.lora)) {
    const Tensor& factors = call["lora_factors"];
    lora = {entries->as<int32_t>(), static_cast<int32_t>(entries->shape[0]), factors.as<uint8_t>(),
            factors.shape[0]};
    const int64_t ranks = lora.parts * kMaxLoraRank;
    gemm.low_rank = {take_matrix(workspace, Format::kBf16, call["x"].shape.rows(), ranks),
                     take_matrix(workspace, Format::kBf16, gemm.b.rows, ranks),
                     workspace.take<int32_t>(lora.parts + 1),
                     static_cast<int32_t>(gemm.b.rows / lora.parts)};
  }
}

Gemm Layer::begin(const Gpu& gpu, Stream stream) const {
  if (gemm.b.format != stored_weight.format) widen_nvfp4(stored_weight, gemm.b, stream);
  if (lora.parts) prepare_low_rank(lora, gemm, gpu, stream);
  Gemm fitted = gemm;
  if (fitted.shards == 0) {
    const int64_t scale_bytes = gemm.b.format == Format::kNvfp4 ? gemm.b.columns / kNvfp4Block : 0;
    fitted.shards = shards_for(gemm.b.rows, gemm.b.row_bytes() + scale_bytes, gpu);
  }
  return fitted;
}

}  // namespace thor_trt
