#include "core/check/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace thor_trt {
namespace {

constexpr double kGainLimit = 0.025;
constexpr int64_t kPatch = 64;
// A value on a rounding boundary may go either way, and then the rest of its row is rounded
// differently. A few rows of each patch may therefore be further off.
constexpr int kBoundaryRows = 3;
constexpr double kBoundaryFactor = 3;

struct Limits {
  double noise;
  double patch_gain;
};

// Of rounding Gaussian operands, relative to the output.
double format_error(std::string_view arithmetic) {
  if (arithmetic == "w4a4") return 0.095;
  if (arithmetic == "fp8") return 0.055;
  return arithmetic == "w4a8" || arithmetic == "w8a8" ? 0.04 : 0.013;
}

Limits limits_between(std::string_view one, std::string_view other, double error_gain) {
  if (one == other) return {0.75 * format_error(one), kGainLimit};
  const double distance = error_gain * std::hypot(format_error(one), format_error(other));
  return {1.5 * distance, kGainLimit + distance / 8};
}

// INT8 holds E4M3 wherever the arithmetic is not exact.
std::vector<float> decode(const HostTensor& tensor) {
  const int64_t width = dtype_bytes(tensor.dtype), count = tensor.shape.volume();
  std::vector<float> values(count);
  const uint8_t* source = tensor.bytes.data();
  for (float *value = values.data(), *end = value + count; value != end; ++value, source += width) {
    if (width > 1) {
      std::memcpy(reinterpret_cast<uint8_t*>(value + 1) - width, source, width);
      continue;
    }
    const int exponent = *source >> 3 & 15, fraction = *source & 7;
    const float size = std::ldexp(exponent ? 8.f + fraction : 2.f * fraction, exponent - 10);
    *value = (*source & 0x7f) == 0x7f ? NAN : *source & 0x80 ? -size : size;
  }
  return values;
}

// Sums over a row, a column or a patch.
struct Region {
  double signal = 0, noise = 0, drift = 0, drift_variance = 0;
  int64_t count = 0;

  void add(double value, double error, double excess) {
    signal += value * value;
    noise += excess * excess;
    drift += value * error;
    drift_variance += value * error * value * error;
    ++count;
  }
  double noise_over(double size) const { return noise == 0 ? 0 : std::sqrt(noise / size); }
  double leeway() const { return 1 + 3 / std::sqrt(count); }
  double gain() const { return signal == 0 ? 0 : drift / signal; }
  double gain_doubt() const { return signal == 0 ? 0 : 4 * std::sqrt(drift_variance) / signal; }
};

void require_rows(const std::vector<Region>& rows, double limit, const char* name) {
  int off = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    const double noise = rows[i].noise_over(rows[i].signal), allowed = limit * rows[i].leeway();
    off = (i % kPatch ? off : 0) + (noise > allowed);
    require(off <= kBoundaryRows &&
                noise <= std::max(allowed, std::min(kBoundaryFactor * allowed, 0.5)),
            "row ", i, " of ", name, " is off by ", noise);
  }
}

double require_close(const HostTensor& actual, const HostTensor& expected,
                     const HostTensor* residual, const Limits& limits, bool may_be_unwritten,
                     const char* name) {
  const std::vector<float> ours = decode(actual), theirs = decode(expected);
  const std::vector<float> added = residual ? decode(*residual) : std::vector<float>(ours.size());
  const double last_place = expected.dtype == DType::kInt8 ? 1. / 8 : 1. / 128;
  const int64_t height = expected.shape.rows(), width = expected.shape[-1];
  const int64_t across = ceil_div(width, kPatch);
  std::vector<Region> rows(height), columns(width), patches(ceil_div(height, kPatch) * across);
  Region whole;
  for (int64_t row = 0, i = 0; row < height; ++row) {
    for (int64_t column = 0; column < width; ++column, ++i) {
      const double wanted = theirs[i], value = wanted - added[i], error = ours[i] - wanted;
      if (!std::isfinite(error)) {
        if (may_be_unwritten && !std::isfinite(wanted)) continue;
        throw Error(
            concat("row ", row, ", column ", column, " of ", name, " is unwritten or not finite"));
      }
      const double excess = std::fmax(std::fabs(error) - std::fabs(wanted) * last_place, 0);
      rows[row].add(value, error, excess);
      columns[column].add(value, error, excess);
      patches[row / kPatch * across + column / kPatch].add(value, error, excess);
      whole.add(value, error, error);
    }
  }

  require_rows(rows, limits.noise, name);
  for (int64_t i = 0; i < width; ++i) {
    // A column that happens to be small is as noisy as the others.
    const double noise = columns[i].noise_over(std::max(columns[i].signal, whole.signal / width));
    require(noise <= limits.noise * columns[i].leeway(), "column ", i, " of ", name, " is off by ",
            noise);
  }
  require(std::abs(whole.gain()) <= kGainLimit, name, " is scaled by ", 1 + whole.gain());
  for (size_t i = 0; i < patches.size(); ++i) {
    require(std::abs(patches[i].gain()) <= limits.patch_gain + patches[i].gain_doubt(), name,
            " is scaled by ", 1 + patches[i].gain(), " from row ", i / across * kPatch, ", column ",
            i % across * kPatch);
  }
  return whole.noise_over(whole.signal);
}

}  // namespace

double require_match(const Node& node, const Tactic& tactic, const std::vector<HostTensor>& inputs,
                     const std::vector<HostTensor>& actual,
                     const std::vector<HostTensor>& expected) {
  const Samples& samples = samples_of(node.op());
  const std::string_view arithmetic = tactic.arithmetic(node.attributes());
  const Limits limits = limits_between(
      arithmetic, node.tactic(kPortableTactic).arithmetic(node.attributes()), samples.error_gain);
  const HostTensor* residual = nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (std::string_view(node.signature().inputs[i].name) == samples.residual)
      residual = &inputs[i];
  }

  double first_error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const char* name = node.signature().outputs[i].name;
    if (arithmetic == "exact" || expected[i].dtype == DType::kInt32) {
      require(actual[i].bytes == expected[i].bytes, name, " has other bytes");
    } else if (i == 0) {
      first_error = require_close(actual[i], expected[i], residual, limits, false, name);
    } else {  // A state, of which only the valid part is written.
      require_close(actual[i], expected[i], nullptr, limits, true, name);
    }
  }
  return first_error;
}

}  // namespace thor_trt
