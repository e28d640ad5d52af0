#include "layers/linear_contract.h"

#include "core/error.h"
#include "device/gemm/low_rank.h"
#include "device/quantise/quantise.h"

namespace thor_trt {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 24;
constexpr int64_t kMaxFeatures = int64_t{1} << 20;
constexpr int64_t kMaxGroups = 65535;  // A grid's second axis.
constexpr int64_t kOutputVector = 8;

}  // namespace

Format format_named(const std::string& name) {
  return name == "nvfp4" ? Format::kNvfp4 : name == "fp8" ? Format::kE4m3 : Format::kBf16;
}

void add_weight_ports(std::vector<Port>& ports, const WeightPorts& names, Format format) {
  ports.push_back({names.weight, format == Format::kBf16 ? DType::kBFloat16 : DType::kInt8});
  if (format == Format::kNvfp4) ports.push_back({names.block_scales, DType::kInt8});
  if (format != Format::kBf16) ports.push_back({names.global_scales, DType::kFloat32});
}

void add_modulation_ports(std::vector<Port>& ports) {
  ports.push_back({"modulation_table", DType::kFloat32});
  ports.push_back({"modulation", DType::kFloat32});
}

void add_lora_ports(std::vector<Port>& ports, const Attributes& attributes,
                    const std::vector<WeightPorts>& layers) {
  if (!attributes.integer("has_lora")) return;
  for (const WeightPorts& names : layers) ports.push_back({names.lora, DType::kInt32});
  ports.push_back({"lora_factors", DType::kBFloat16});
}

int64_t check_weight(const Call& call, const WeightPorts& names, Format format, int64_t columns,
                     int64_t stacked) {
  const bool nvfp4 = format == Format::kNvfp4;
  const int64_t step = kNvfp4Block * (nvfp4 ? kScaleTileColumns : 1);
  require(columns > 0 && columns % step == 0 && columns <= kMaxFeatures, names.weight, " takes ",
          columns, " features; that must be a multiple of ", step, ", up to ", kMaxFeatures);
  const int64_t rows = call[names.weight].shape[0];
  require(rows > 0 && rows % (stacked * kOutputVector) == 0 && rows <= stacked * kMaxFeatures,
          names.weight, " gives ", rows, " features; that must be a multiple of ",
          stacked * kOutputVector, ", up to ", stacked * kMaxFeatures);
  call.require_shape(names.weight, {rows, nvfp4 ? columns / 2 : columns});
  if (nvfp4) {
    call.require_shape(names.block_scales, {round_up(rows, kScaleTileRows), columns / kNvfp4Block});
  }
  if (format != Format::kBf16) {
    const Shape& scales = call[names.global_scales].shape;
    require(scales.rank == 1 && scales[0] > 0 &&
                (scales[0] == rows || rows % (scales[0] * kOutputVector) == 0),
            names.global_scales, " is ", scales, "; it must have one entry for each of the ", rows,
            " output features, or split them into equal multiples of ", kOutputVector);
  }
  if (call.find(names.bias)) call.require_shape(names.bias, {rows});
  if (const Tensor* entries = call.find(names.lora)) {
    const Shape &shape = entries->shape, &factors = call["lora_factors"].shape;
    require(shape.rank == 2 && shape[1] == 2 && shape[0] > 0 && shape[0] <= kMaxLoraParts &&
                rows % shape[0] == 0,
            names.lora, " is ", shape, "; it must be [P, 2], where P is at most ", kMaxLoraParts,
            " and divides the ", rows, " output features");
    require(factors.rank == 1, "lora_factors is ", factors, "; it must have one axis");
  }
  return rows / stacked;
}

int64_t check_rows(const Call& call, bool has_norm, bool is_quantised) {
  const Shape& x = call["x"].shape;
  require(x.rows() <= kMaxRows, "x is ", x, "; it may have at most ", kMaxRows, " rows");
  require(!has_norm || x[-1] <= kMaxNormColumns, "x is ", x, "; a norm spans at most ",
          kMaxNormColumns, " features");
  require(!is_quantised || x[-1] <= kMaxQuantiseColumns, "x is ", x,
          "; a quantised row has at most ", kMaxQuantiseColumns, " features");
  if (call.find("input_bound")) call.require_shape("input_bound", {1});
  return x[-1];
}

void check_modulation(const Call& call, const char* row_attribute, int64_t columns) {
  const Shape &x = call["x"].shape, &table = call["modulation_table"].shape;
  const Shape& values = call["modulation"].shape;
  require(x.rank >= 3, "x is ", x, "; with a modulation it needs batch, token and feature axes");
  require(table.rank == 3 && table[0] == 1 && table[2] == columns, "modulation_table is ", table,
          "; it must be [1, rows, ", columns, "]");
  require(values.rank == 4 && values[0] == x[0] && (values[1] == 1 || values[1] == x[1]) &&
              (values[2] == 1 || values[2] == table[1]) && values[3] == columns,
          "modulation is ", values, "; it must be [", x[0], ", 1 or ", x[1], ", 1 or ", table[1],
          ", ", columns, "]");
  require(values[0] * values[1] <= kMaxGroups, "modulation is ", values, "; it may have at most ",
          kMaxGroups, " timesteps");
  const int32_t row = call.attributes.integer(row_attribute);
  require(row >= 0 && row < table[1], row_attribute, " is ", row, ", but modulation_table has ",
          table[1], " rows");
}

void check_linear_attributes(const Attributes& attributes) {
  require(attributes.real("epsilon") > 0, "epsilon must be positive");
  require(attributes.integer("shards") >= 0, "shards must be positive, or 0 to fit the GPU's L2");
}

}  // namespace thor_trt
