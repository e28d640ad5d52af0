// Sample inputs for the ports of linear_contract.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check/sample.h"
#include "layers/linear_contract.h"

namespace thor_trt {

// Of x, in three frames of each sequence: 774 rows to check, and 4680 to time.
inline Shape sample_tokens(Purpose purpose, int64_t features) {
  return purpose == Purpose::kCheck ? Shape{2, 3, 129, features} : Shape{1, 3, 1560, features};
}

// A layer that multiplies its input's size by `size` to twice that, in `parts` runs of rows.
inline void add_layer(Sample& sample, const WeightPorts& ports, Format format, int64_t rows,
                      int64_t columns, int64_t parts, float size = 1) {
  // The root mean squares of the codes below.
  constexpr float kE4m3Size = 100, kNvfp4Size = 410;
  const bool nvfp4 = format == Format::kNvfp4;
  const float deviation = size / std::sqrt(static_cast<float>(columns));
  const float scale = deviation / (nvfp4 ? kNvfp4Size : kE4m3Size);
  const Fill weights = nvfp4                     ? Fill::uniform(0, 255)
                       : format == Format::kE4m3 ? Fill::signed_codes(0x58, 0x77)
                                                 : Fill::normal(deviation);
  sample.push_back({ports.weight, {rows, nvfp4 ? columns / 2 : columns}, weights});
  sample.push_back({ports.block_scales,
                    {round_up(rows, kScaleTileRows), columns / kNvfp4Block},
                    Fill::uniform(0x68, 0x77)});
  sample.push_back({ports.global_scales, {parts}, Fill::uniform(scale, 2 * scale)});
  sample.push_back({ports.bias, {rows}, Fill::normal(0.25f)});
}

// A LoRA about as strong as the weights, for `parts` of at most `features` inputs and outputs. The
// parts have different ranks, the first of more than one step. Timings are those without a LoRA.
inline void add_lora(Sample& sample, Purpose purpose, const std::vector<WeightPorts>& layers,
                     int64_t parts, int64_t features) {
  constexpr int32_t kRank = 72, kRankStep = 24;
  const auto set_entries = [](Bytes& bytes) {
    for (int32_t part = 0; part * 2 * sizeof part < bytes.size(); ++part) {
      const int32_t entry[] = {kRank - part * kRankStep, part * kRank};
      std::memcpy(&bytes[part * sizeof entry], entry, sizeof entry);
    }
  };
  for (const WeightPorts& ports : layers) {
    sample.push_back({ports.lora, {parts, 2}, Fill::constant(0)});
    if (purpose == Purpose::kCheck) sample.back().edit = set_entries;
  }
  const float deviation = std::pow(static_cast<float>(kRank * features), -0.25f);
  sample.push_back({"lora_factors", {kRank * (2 * features + parts)}, Fill::normal(deviation)});
}

// One for each frame of `x`, around 1 so that a gate hides nothing.
inline void add_modulation(Sample& sample, int32_t last_row, const Shape& x, int64_t width) {
  const int64_t rows = int64_t{1} + std::max(last_row, 0);
  sample.push_back({"modulation_table", {1, rows, width}, Fill::normal(0.2f, 0.75f)});
  sample.push_back({"modulation", {x[0], x[1], rows, width}, Fill::normal(0.2f)});
}

inline void add_modulation(Sample& sample, const Attributes& attributes, const Shape& x,
                           int64_t width) {
  const int32_t last_row =
      std::max({attributes.integer("shift_row"), attributes.integer("scale_row"),
                attributes.integer("gate_row")});
  add_modulation(sample, last_row, x, width);
}

}  // namespace thor_trt
