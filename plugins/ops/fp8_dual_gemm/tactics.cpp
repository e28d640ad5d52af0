// One pass normalises and quantises the rows; one GEMM does the rest. A few rows take a GEMV.
#include <iterator>
#include <utility>

#include "layers/linear.h"
#include "ops/fp8_dual_gemm/fp8_dual_gemm.h"

namespace thor_trt::fp8_dual_gemm {
namespace {

using Kernel = void(const DualGemm&, const Gpu&, Stream);

enum class Family { kPortable, kHopper, kThor };

// Hopper's tensor cores have no FP4, so there the weights are first widened to E4M3.
constexpr bool widens(Family family, Format stored) {
  return family == Family::kHopper && stored == Format::kNvfp4;
}

DualGemm describe(const Call& call) {
  const Format format = weight_format(call.attributes);
  const bool gelu = call.attributes.choice("activation") == "gelu";
  return {bf16_matrix(call["x"]),
          nullptr,
          projection(call, kGatePorts, format),
          projection(call, kUpPorts, format),
          gelu ? Activation::kGelu : Activation::kSilu,
          call.data<float>("output_scale"),
          call.data<uint8_t>("y"),
          call.attributes.integer("shards")};
}

// `stored` with the operands that a GEMM takes, in the workspace.
struct Operands {
  Operands(const DualGemm& stored, Family family, Workspace& workspace) : gemm(stored) {
    if (widens(family, stored.up.weight.format)) {
      for (Matrix* weight : {&gemm.gate.weight, &gemm.up.weight})
        *weight = take_matrix(workspace, Format::kE4m3, weight->rows, weight->columns);
      gemm.weight_unit = kWidenedUnit;
    }
    rows.x = stored.x.data;
    gemm.x = rows.out =
        take_matrix(workspace, gemm.up.weight.format, stored.x.rows, stored.x.columns);
    gemm.row_scales = rows.row_scales = workspace.take<float>(stored.x.rows);
  }

  DualGemm gemm;
  QuantiseRows rows;
};

void launch_gemv(const Call& call, const DualGemm& stored, const Gpu& gpu, Stream stream) {
  Gemv few;
  few.x = stored.x;
  few.norm = {call.data<float>("norm_weight"), call.attributes.real("epsilon")};
  few.projection = stored.gate;
  few.activation = stored.activation;
  few.multiplier = stored.up;
  few.out_scale = stored.out_scale;
  few.out = stored.out;
  gemv(few, gpu, stream);
}

template <Family kFamily>
const char* arithmetic(const Attributes& attributes) {
  const Format format = weight_format(attributes);
  return format == Format::kE4m3 ? "w8a8" : widens(kFamily, format) ? "w4a8" : "w4a4";
}

template <Family kFamily>
void reserve(const Call& call, Workspace& workspace) {
  if (!suits_gemv(bf16_matrix(call["x"]))) Operands(describe(call), kFamily, workspace);
}

template <Family kFamily, Kernel kKernel>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  const DualGemm stored = describe(call);
  if (suits_gemv(stored.x)) return launch_gemv(call, stored, gpu, stream);
  auto [gemm, rows] = Operands(stored, kFamily, workspace);
  if (widens(kFamily, stored.up.weight.format)) {
    widen_nvfp4(stored.gate.weight, gemm.gate.weight, stream);
    widen_nvfp4(stored.up.weight, gemm.up.weight, stream);
  }
  if (call.find("norm_weight")) rows.norm = rms_norm(call);
  rows.bound = call.data<float>("input_bound");
  (kFamily == Family::kThor ? quantise_rows_sm110 : quantise_rows)(rows, gpu, stream);
  if (gemm.shards == 0) {
    const int64_t scale_bytes = gemm.x.format == Format::kNvfp4 ? gemm.x.columns / kNvfp4Block : 0;
    gemm.shards = shards_for(gemm.up.weight.rows, 2 * (gemm.x.row_bytes() + scale_bytes), gpu);
  }
  kKernel(gemm, gpu, stream);
}

template <Family kFamily, Kernel kKernel>
Tactic tactic(int32_t number, const char* name, const char* (*refusal)(const Gpu&)) {
  return {number,
          name,
          refusal,
          arithmetic<kFamily>,
          reserve<kFamily>,
          launch<kFamily, kKernel>,
          /*unproven=*/kFamily == Family::kThor};
}

template <size_t... kHopper, size_t... kThor>
std::vector<Tactic> all_tactics(std::index_sequence<kHopper...>, std::index_sequence<kThor...>) {
  return {
      tactic<Family::kHopper, dual_gemm_sm90<kHopper>>(
          kSm90Variants[kHopper].tactic, kSm90Variants[kHopper].name, refuses_all_but_hopper)...,
      tactic<Family::kThor, dual_gemm_sm110<kThor>>(
          kSm110Variants[kThor].tactic, kSm110Variants[kThor].name, refuses_all_but_thor)...,
      tactic<Family::kPortable, dual_gemm_portable>(kPortableTactic, "portable",
                                                    refuses_before_ampere)};
}

}  // namespace

std::vector<Tactic> tactics() {
  return all_tactics(std::make_index_sequence<std::size(kSm90Variants)>{},
                     std::make_index_sequence<std::size(kSm110Variants)>{});
}

}  // namespace thor_trt::fp8_dual_gemm
