// y = activation(h @ gate.T + gate_bias) * (h @ up.T + up_bias), where h = quantise(norm(x))
#pragma once

#include "device/gemm/gemm.h"
#include "device/gemv/gemv.h"
#include "layers/linear_contract.h"

namespace thor_trt::fp8_dual_gemm {

inline constexpr WeightPorts kGatePorts{"gate_weight", "gate_block_scales", "gate_global_scales",
                                        "gate_bias"};
inline constexpr WeightPorts kUpPorts{"up_weight", "up_block_scales", "up_global_scales",
                                      "up_bias"};

inline Format weight_format(const Attributes& attributes) {
  return format_named(attributes.choice("weight_format"));
}

std::vector<Tactic> tactics();

struct DualGemm {
  Matrix x;  // In the format of the weights: E4M3 or NVFP4.
  const float* row_scales;
  Projection gate, up;
  Activation activation;
  const float* out_scale;  // If given, it divides the output, which is then E4M3 and not BF16.
  uint8_t* out;
  int32_t shards;
  float weight_unit = 1;  // Only on Hopper, where NVFP4 weights arrive widened to E4M3.
};

void dual_gemm_portable(const DualGemm& args, const Gpu& gpu, Stream stream);

struct Sm90Variant {
  int32_t tactic;
  const char* name;
  int cluster;  // Blocks of 128 rows that share their weights.
  int columns;  // Of the output, per tile.
  int stages;
};

// Each entry is a tactic, compiled in sm90_variant_<index>.cu. The first is for many rows, and the
// others waste less on few.
inline constexpr Sm90Variant kSm90Variants[] = {
    {kSm90Tactic, "sm90", 2, 128, 4},
    {3, "sm90_128x128", 1, 128, 4},
    {4, "sm90_128x64", 1, 64, 6},
};

template <int kVariant>
void dual_gemm_sm90(const DualGemm& args, const Gpu& gpu, Stream stream);

template <int kVariant>  // Of kSm110Variants.
void dual_gemm_sm110(const DualGemm& args, const Gpu& gpu, Stream stream);

}  // namespace thor_trt::fp8_dual_gemm
