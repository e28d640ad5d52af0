// One pass over x, then two GEMMs. The hidden values never exist in BF16: that pass bounds them, so
// the first GEMM's epilogue can write the second's operand.
#include "device/linear.h"
#include "ops/nvfp4_split_n_ffn/nvfp4_split_n_ffn.h"

namespace thor_trt::nvfp4_split_n_ffn {
namespace {

struct Steps {
  Steps(const GemmCore& core, const Call& call, Workspace& workspace)
      : up(core, call, kUp, Format::kNvfp4, workspace),
        down(core, call, kDown, Format::kNvfp4, workspace) {
    const Matrix& weight = up.gemm.b;
    const int64_t tokens = call["x"].shape.rows();
    up.gemm.a = rows.out = take_matrix(workspace, weight.format, tokens, weight.columns);
    up.gemm.epilogue.row_scales = rows.row_scales = workspace.take<float>(tokens);
    down.gemm.a = up.gemm.epilogue.out = take_matrix(workspace, weight.format, tokens, weight.rows);
    rows.hidden_scales = workspace.take<float>(tokens);
    down.gemm.epilogue.row_scales = up.gemm.epilogue.out_scales = rows.hidden_scales;
  }

  Layer up, down;
  QuantiseRows rows;
};

template <const GemmCore& kCore>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  Steps steps(kCore, call, workspace);
  steps.rows.x = call.data<uint8_t>("x");
  steps.rows.bound = call.data<float>("input_bound");
  steps.rows.norm = modulated_norm(call);
  steps.rows.hidden_bound = call.data<float>("hidden_bound");
  quantise_rows(steps.rows, gpu, stream);

  steps.up.gemm.epilogue.gelu = true;
  steps.up.launch(gpu, stream);

  Epilogue& last = steps.down.gemm.epilogue;
  last.gate = modulation_row(call, "gate_row");
  last.residual = steps.rows.x;
  last.out = bf16_matrix(call["y"]);
  steps.down.launch(gpu, stream);
}

template <const GemmCore& kCore>
Tactic tactic(int32_t number, const char* name, const char* (*refusal)(const Gpu&)) {
  return {number,
          name,
          refusal,
          [](const Attributes&) { return kCore.arithmetic(Format::kNvfp4); },
          [](const Call& call, Workspace& workspace) { Steps(kCore, call, workspace); },
          launch<kCore>};
}

}  // namespace

std::vector<Tactic> tactics() {
  return {tactic<kSm90Gemm>(kSm90Tactic, "sm90", refuses_all_but_hopper),
          tactic<kPortableGemm>(kPortableTactic, "portable", refuses_before_ampere)};
}

}  // namespace thor_trt::nvfp4_split_n_ffn
