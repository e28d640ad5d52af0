// One pass normalises and quantises the rows; one GEMM does the rest.
#include "device/linear.h"
#include "ops/fused_linear/fused_linear.h"

namespace thor_trt::fused_linear {
namespace {

struct Steps {
  Steps(const GemmCore& core, const Call& call, Workspace& workspace)
      : layer(core, call, kPorts, weight_format(call.attributes), workspace) {
    const Matrix x = bf16_matrix(call["x"]);
    const Format format = layer.gemm.b.format;
    reads_x_directly = format == Format::kBf16 && call.attributes.choice("norm") == "none";
    rows.out = reads_x_directly ? x : take_matrix(workspace, format, x.rows, x.columns);
    if (format != Format::kBf16) rows.row_scales = workspace.take<float>(x.rows);
  }

  Layer layer;
  QuantiseRows rows;
  bool reads_x_directly;
};

LayerNorm layer_norm(const Call& call) {
  using Kind = LayerNorm::Kind;
  const std::string& name = call.attributes.choice("norm");
  if (name == "modulated") return modulated_norm(call);
  LayerNorm norm;
  norm.kind = name == "affine" ? Kind::kAffine : name == "plain" ? Kind::kPlain : Kind::kNone;
  norm.epsilon = call.attributes.real("epsilon");
  norm.weight = call.data<float>("norm_weight");
  norm.bias = call.data<float>("norm_bias");
  return norm;
}

template <const GemmCore& kCore>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  Steps steps(kCore, call, workspace);
  steps.rows.x = call.data<uint8_t>("x");
  steps.rows.bound = call.data<float>("input_bound");
  steps.rows.norm = layer_norm(call);
  if (!steps.reads_x_directly) quantise_rows(steps.rows, gpu, stream);

  steps.layer.gemm.a = steps.rows.out;
  Epilogue& epilogue = steps.layer.gemm.epilogue;
  const std::string& kind = call.attributes.choice("epilogue");
  epilogue.row_scales = steps.rows.row_scales;
  epilogue.gelu = kind == "gelu";
  if (kind == "gated_residual") epilogue.gate = modulation_row(call, "gate_row");
  epilogue.residual = call.data<uint8_t>("residual");
  epilogue.out = bf16_matrix(call["y"]);
  steps.layer.launch(gpu, stream);
}

template <const GemmCore& kCore>
Tactic tactic(int32_t number, const char* name, const char* (*refusal)(const Gpu&)) {
  return {number,
          name,
          refusal,
          [](const Attributes& attributes) { return kCore.arithmetic(weight_format(attributes)); },
          [](const Call& call, Workspace& workspace) { Steps(kCore, call, workspace); },
          launch<kCore>};
}

}  // namespace

std::vector<Tactic> tactics() {
  return {tactic<kSm90Gemm>(kSm90Tactic, "sm90", refuses_all_but_hopper),
          tactic<kPortableGemm>(kPortableTactic, "portable", refuses_before_ampere)};
}

}  // namespace thor_trt::fused_linear
