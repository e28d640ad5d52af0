// One pass normalises and quantises the rows; one GEMM does the rest. A few rows take a GEMV.
#include <iterator>
#include <utility>

#include "layers/linear.h"
#include "ops/fp8_dual_gemm/fp8_dual_gemm.h"

namespace thor_trt::fp8_dual_gemm {
namespace {

using Kernel = void(const DualGemm&, const Gpu&, Stream);

QuantiseRows take_rows(const Call& call, Workspace& workspace) {
  const Matrix x = bf16_matrix(call["x"]);
  QuantiseRows rows;
  rows.x = x.data;
  if (call.find("norm_weight")) rows.norm = rms_norm(call);
  rows.bound = call.data<float>("input_bound");
  rows.out = take_matrix(workspace, Format::kE4m3, x.rows, x.columns);
  rows.row_scales = workspace.take<float>(x.rows);
  return rows;
}

template <Kernel kKernel>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  const QuantiseRows rows = take_rows(call, workspace);
  const bool gelu = call.attributes.choice("activation") == "gelu";
  DualGemm args{rows.out,
                rows.row_scales,
                projection(call, kGatePorts, Format::kE4m3),
                projection(call, kUpPorts, Format::kE4m3),
                gelu ? Activation::kGelu : Activation::kSilu,
                call.data<float>("output_scale"),
                call.data<uint8_t>("y"),
                call.attributes.integer("shards")};
  if (suits_gemv(args.x)) {
    Gemv few;
    few.x = bf16_matrix(call["x"]);
    few.norm = {rows.norm.weight, rows.norm.epsilon};
    few.projection = args.gate;
    few.activation = args.activation;
    few.multiplier = args.up;
    few.out_scale = args.out_scale;
    few.out = args.out;
    return gemv(few, gpu, stream);
  }
  if (args.shards == 0) args.shards = shards_for(args.up.weight.rows, 2 * args.x.columns, gpu);
  quantise_rows(rows, gpu, stream);
  kKernel(args, gpu, stream);
}

template <Kernel kKernel>
Tactic tactic(int32_t number, const char* name, const char* (*refusal)(const Gpu&)) {
  return {number,
          name,
          refusal,
          [](const Attributes&) { return "w8a8"; },
          [](const Call& call, Workspace& workspace) { take_rows(call, workspace); },
          launch<kKernel>,
          /*unproven=*/refusal == refuses_all_but_thor};
}

template <size_t... kHopper, size_t... kThor>
std::vector<Tactic> all_tactics(std::index_sequence<kHopper...>, std::index_sequence<kThor...>) {
  return {tactic<dual_gemm_sm90<kHopper>>(kSm90Variants[kHopper].tactic,
                                          kSm90Variants[kHopper].name, refuses_all_but_hopper)...,
          tactic<dual_gemm_sm110<kThor>>(kSm110Variants[kThor].tactic, kSm110Variants[kThor].name,
                                         refuses_all_but_thor)...,
          tactic<dual_gemm_portable>(kPortableTactic, "portable", refuses_before_ampere)};
}

}  // namespace

std::vector<Tactic> tactics() {
  return all_tactics(std::make_index_sequence<std::size(kSm90Variants)>{},
                     std::make_index_sequence<std::size(kSm110Variants)>{});
}

}  // namespace thor_trt::fp8_dual_gemm
