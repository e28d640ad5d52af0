// One pass normalises and quantises the rows; one GEMM does the rest. A few rows take a GEMV.
#include <algorithm>

#include "core/node.h"
#include "device/gemm/gemm_one_wave.h"
#include "device/gemv/gemv_pair.h"
#include "layers/linear.h"
#include "ops/fused_linear/cublaslt/cublaslt.h"
#include "ops/fused_linear/cublaslt/cublaslt_api.h"
#include "ops/fused_linear/fused_linear.h"

namespace thor_trt::fused_linear {
namespace {

LayerNorm layer_norm(const Call& call) {
  using Kind = LayerNorm::Kind;
  const std::string& name = call.attributes.choice("norm");
  if (name == "modulated") return modulated_norm(call);
  if (name == "rms") return rms_norm(call);
  if (name == "affine") return affine_norm(call);
  LayerNorm norm;
  norm.kind = name == "plain" ? Kind::kPlain : Kind::kNone;
  norm.epsilon = call.attributes.real("epsilon");
  return norm;
}

// The GEMV has no low-rank term.
bool takes_gemv(const Call& call) {
  if (!call.attributes.integer("rounds_inputs")) return true;
  return suits_gemv(bf16_matrix(call["x"])) && !call.find("lora");
}

// Where the GEMV's input goes if it needs a layer norm. The GEMV does an RMS norm itself.
Matrix take_normalised_rows(const Call& call, Workspace& workspace) {
  const std::string& norm = call.attributes.choice("norm");
  if (norm == "none" || norm == "rms") return {};
  const Matrix x = bf16_matrix(call["x"]);
  return take_matrix(workspace, Format::kBf16, std::min<int64_t>(x.rows, kGemvRows), x.columns);
}

// Only a node that may not round its inputs has more than one run. Each reads the weights again.
void gemv_in_runs(Gemv args, const Gpu& gpu, Stream stream) {
  const Matrix x = args.x;
  const Matrix y{Format::kBf16, x.rows, static_cast<int32_t>(args.projection.weight.rows),
                 static_cast<uint8_t*>(args.out)};
  for (int64_t first = 0; first < x.rows; first += kGemvRows) {
    args.x.rows = std::min<int64_t>(x.rows - first, kGemvRows);
    args.x.data = x.data + first * x.row_bytes();
    args.out = y.data + first * y.row_bytes();
    gemv(args, gpu, stream);
  }
}

void launch_gemv(const Call& call, const Matrix& normalised, const Gpu& gpu, Stream stream) {
  Gemv args;
  args.x = bf16_matrix(call["x"]);
  if (normalised.rows > 0) {
    QuantiseRows rows;
    rows.x = args.x.data;
    rows.norm = layer_norm(call);
    rows.out = args.x = normalised;
    quantise_rows(rows, gpu, stream);
  } else {
    args.norm = {call.data<float>("norm_weight"), call.attributes.real("epsilon")};
  }
  args.projection = projection(call, kPorts, weight_format(call.attributes));
  const std::string& kind = call.attributes.choice("epilogue");
  if (kind == "gelu") args.activation = Activation::kGelu;
  if (kind == "gated_residual") args.gate = modulation_row(call, "gate_row");
  args.residual = call.data<uint8_t>("residual");
  args.out = call["y"].data;
  if (!call.find("side_weight")) return gemv_in_runs(args, gpu, stream);
  Gemv side;
  side.x = args.x;
  side.norm = args.norm;
  side.projection = projection(call, kSidePorts, Format::kBf16);
  side.out = call["side_y"].data;
  gemv_pair(args, side, gpu, stream);
}

// In a GEMM, the side product is a layer of its own.
template <class Body>
void for_each_layer(const Call& call, Body body) {
  body(call);
  if (!call.find("side_weight")) return;
  Attributes attributes = call.attributes;
  attributes.set_from_text(
      "weight_format=bf16;has_bias=0;epilogue=none;has_input_bound=0;has_lora=0;has_side=0");
  const Node side(find_op("FusedLinear"), attributes);
  std::vector<Tensor> inputs, outputs{call["side_y"]};
  for (const Port& port : side.signature().inputs)
    inputs.push_back(std::string_view(port.name) == kPorts.weight ? call["side_weight"]
                                                                  : call[port.name]);
  body(Call{side.attributes(), side.signature(), inputs, outputs});
}

struct Steps {
  Steps(const GemmCore& core, const Call& call, Workspace& workspace)
      : layer(core, call, kPorts, weight_format(call.attributes), workspace) {
    const Matrix x = bf16_matrix(call["x"]);
    const Format format = layer.gemm.b.format;
    reads_x_directly = format == Format::kBf16 && call.attributes.choice("norm") == "none";
    layer.gemm.a = rows.out =
        reads_x_directly ? x : take_matrix(workspace, format, x.rows, x.columns);
    if (format != Format::kBf16) rows.row_scales = workspace.take<float>(x.rows);
  }

  // Only for tensors that have addresses.
  void connect(const Call& call) {
    rows.x = call.data<uint8_t>("x");
    rows.bound = call.data<float>("input_bound");
    rows.norm = layer_norm(call);
    Epilogue& epilogue = layer.gemm.epilogue;
    const std::string& kind = call.attributes.choice("epilogue");
    epilogue.row_scales = rows.row_scales;
    epilogue.gelu = kind == "gelu";
    if (kind == "gated_residual") epilogue.gate = modulation_row(call, "gate_row");
    epilogue.residual = call.data<uint8_t>("residual");
    epilogue.out = bf16_matrix(call["y"]);
  }

  Layer layer;
  QuantiseRows rows;
  bool reads_x_directly;
};

// The two ways to launch the GEMM.
struct OwnKernel {
  OwnKernel(const Call&, Workspace&) {}
  void launch(const Layer& layer, const Gpu& gpu, Stream stream) const {
    layer.launch(gpu, stream);
  }
};

struct Cublaslt {
  Cublaslt(const Call& call, Workspace& workspace)
      : product(call.find("input_bound") || !call.find("global_scales"), workspace) {}
  void launch(const Layer& layer, const Gpu& gpu, Stream stream) const {
    product.launch(layer.begin(gpu, stream), gpu, stream);
  }

  cublaslt::Product product;
};

template <class Multiplier>
struct Linear {
  static const char* arithmetic(const GemmCore& core, const Attributes& attributes) {
    const bool rounds = attributes.integer("rounds_inputs");
    return core.arithmetic(rounds ? weight_format(attributes) : Format::kBf16);
  }

  static void reserve(const GemmCore& core, const Call& call, Workspace& workspace) {
    take_normalised_rows(call, workspace);
    if (takes_gemv(call)) return;
    for_each_layer(call, [&](const Call& layer) {
      const Steps steps(core, layer, workspace);
      const Multiplier multiplier(layer, workspace);
    });
  }

  static void launch(const GemmCore& core, const Call& call, const Gpu& gpu, Workspace& workspace,
                     Stream stream) {
    const Matrix normalised = take_normalised_rows(call, workspace);
    if (takes_gemv(call)) return launch_gemv(call, normalised, gpu, stream);
    for_each_layer(call, [&](const Call& layer) {
      Steps steps(core, layer, workspace);
      steps.connect(layer);
      if (!steps.reads_x_directly) core.quantise(steps.rows, gpu, stream);
      Multiplier(layer, workspace).launch(steps.layer, gpu, stream);
    });
  }
};

template <const char* (*kRefusal)(const Gpu&), Format kFormat>
const char* refuses_without_cublaslt(const Gpu& gpu) {
  const char* reason = kRefusal(gpu);
  return reason ? reason : cublaslt::refusal(kFormat);
}

// A short prompt's projections are too small for Hopper's usual tiles.
constexpr GemmCore kFittedSm90{kSm90Tactic,      "sm90",        refuses_all_but_hopper,
                               gemm_fitted_sm90, quantise_rows, /*widens_nvfp4=*/true};

// Their kernels are cuBLASLt's, so they have no `launch`.
constexpr GemmCore kCublaslt{20, "cublaslt",
                             refuses_without_cublaslt<refuses_all_but_thor, Format::kNvfp4>,
                             nullptr, quantise_rows_sm110};
constexpr GemmCore kCublasltSm90{
    21,      "cublaslt_sm90", refuses_without_cublaslt<refuses_all_but_hopper, Format::kE4m3>,
    nullptr, quantise_rows,   /*widens_nvfp4=*/true};

template <const GemmCore& kCore>
Tactic cublaslt_tactic() {
  Tactic tactic = gemm_tactic<Linear<Cublaslt>, kCore>();
  tactic.prepare = [](const Call& call, Workspace& workspace) {
    if (takes_gemv(call)) return;
    for_each_layer(call, [&](const Call& layer) {
      Steps steps(kCore, layer, workspace);
      steps.connect(layer);
      Cublaslt(layer, workspace).product.tune(steps.layer.gemm);
    });
  };
  return tactic;
}

}  // namespace

std::vector<Tactic> tactics() {
  Tactic thor = cublaslt_tactic<kCublaslt>(), hopper = cublaslt_tactic<kCublasltSm90>();
  thor.unproven = true;
  // JetPack and PyTorch each bring a copy.
  thor.library_version = [] { return cublaslt::api().GetVersion(); };
  hopper.only_by_name = true;  // It is there to run the same host code on a GPU that we have.
  std::vector<Tactic> all = gemm_tactics<Linear<OwnKernel>>();
  static_assert(kGemmCores[0].tactic == kSm90Tactic);
  all[0] = gemm_tactic<Linear<OwnKernel>, kFittedSm90>();
  all.insert(all.end() - 1, {thor, hopper});
  return all;
}

}  // namespace thor_trt::fused_linear
