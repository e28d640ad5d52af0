// One pass over x, then two GEMMs. The hidden values never exist in BF16: that pass bounds them, so
// the first GEMM's epilogue can write the second's operand.
#include "layers/linear.h"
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

struct Ffn {
  static const char* arithmetic(const GemmCore& core, const Attributes&) {
    return core.arithmetic(Format::kNvfp4);
  }

  static void reserve(const GemmCore& core, const Call& call, Workspace& workspace) {
    Steps(core, call, workspace);
  }

  static void launch(const GemmCore& core, const Call& call, const Gpu& gpu, Workspace& workspace,
                     Stream stream) {
    Steps steps(core, call, workspace);
    steps.rows.x = call.data<uint8_t>("x");
    steps.rows.bound = call.data<float>("input_bound");
    steps.rows.norm = modulated_norm(call);
    steps.rows.hidden_bound = call.data<float>("hidden_bound");
    core.quantise(steps.rows, gpu, stream);

    steps.up.gemm.epilogue.gelu = true;
    steps.up.launch(gpu, stream);

    Epilogue& last = steps.down.gemm.epilogue;
    last.gate = modulation_row(call, "gate_row");
    last.residual = steps.rows.x;
    last.out = bf16_matrix(call["y"]);
    steps.down.launch(gpu, stream);
  }
};

}  // namespace

std::vector<Tactic> tactics() { return gemm_tactics<Ffn>(); }

}  // namespace thor_trt::nvfp4_split_n_ffn
