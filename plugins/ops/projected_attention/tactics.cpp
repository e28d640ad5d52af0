// With NVFP4 operands, neither attention's result nor cross-attention's queries exist in BF16: the
// core writes the last GEMM's operand, and the first GEMM writes E4M3.
//
// Hopper's GEMM takes E4M3 rows, whose one scale cannot be settled after they are written. So
// `sm90` makes the launches of the separate ops.
#include <optional>

#include "layers/linear.h"
#include "layers/normed_attention.h"
#include "ops/projected_attention/projected_attention.h"

namespace thor_trt::projected_attention {
namespace {

AttentionCore attention_core(const GemmCore& core) {
  if (core.tactic == kPortableTactic) return attend_portable;
  return core.tactic == kSm90Tactic ? attend_sm90 : attend_sm110;
}

// Cross-attention's query(norm(x)).
struct Queries {
  Queries(const GemmCore& core, const Call& call, Workspace& workspace)
      : layer(core, call, kQuery, Format::kNvfp4, workspace) {
    const Matrix& weight = layer.gemm.b;
    const int64_t tokens = call["x"].shape.rows();
    Epilogue& epilogue = layer.gemm.epilogue;
    rows.x = call.data<uint8_t>("x");
    rows.bound = call.data<float>("input_bound");
    rows.norm = affine_norm(call);
    layer.gemm.a = rows.out = take_matrix(workspace, weight.format, tokens, weight.columns);
    epilogue.row_scales = rows.row_scales = workspace.take<float>(tokens);
    rows.hidden_is_e4m3 = weight.format == Format::kNvfp4;
    const Format format = rows.hidden_is_e4m3 ? Format::kE4m3 : Format::kBf16;
    epilogue.out = take_matrix(workspace, format, tokens, weight.rows);
    if (!rows.hidden_is_e4m3) return;
    rows.hidden_bound = call.data<float>("query_bound");
    epilogue.out_scales = rows.hidden_scales = workspace.take<float>(tokens);
  }

  void hand_to(NormedAttention& next) const {
    const Matrix& out = layer.gemm.epilogue.out;
    const int32_t tokens = next.attention.queries;
    const int64_t bytes = element_bits(out.format) / 8;
    next.pack.query.rows = {out.data,           tokens, tokens * out.row_bytes(), out.row_bytes(),
                            kHeadWidth * bytes, bytes};
    next.pack.query_row_scales = rows.hidden_scales;
  }

  Layer layer;
  QuantiseRows rows;
};

struct Steps {
  Steps(const GemmCore& core, const Call& call, Workspace& workspace)
      : heads(call, Format::kE4m3, workspace), out(core, call, kOut, Format::kNvfp4, workspace) {
    if (is_cross(call.attributes)) queries.emplace(core, call, workspace);
    const Matrix& weight = out.gemm.b;
    const int64_t tokens = call["x"].shape.rows();
    out.gemm.a = rows.out = take_matrix(workspace, weight.format, tokens, weight.columns);
    out.gemm.epilogue.row_scales = rows.row_scales = workspace.take<float>(tokens);
    rows.bound = call.data<float>("attended_bound");
    if (weight.format == Format::kNvfp4) {
      float* head_scales = workspace.take<float>(tokens * heads.attention.layout.heads);
      heads.attention.nvfp4 = {rows.out, rows.bound, head_scales, rows.row_scales};
    } else {
      rows.x = heads.attention.out =
          take_matrix(workspace, Format::kBf16, tokens, weight.columns).data;
    }
  }

  std::optional<Queries> queries;
  NormedAttention heads;
  QuantiseRows rows;  // Launched only if the core writes BF16.
  Layer out;
};

struct Projected {
  static const char* arithmetic(const GemmCore& core, const Attributes&) {
    return core.arithmetic(Format::kNvfp4);
  }

  static void reserve(const GemmCore& core, const Call& call, Workspace& workspace) {
    Steps(core, call, workspace);
  }

  static void launch(const GemmCore& core, const Call& call, const Gpu& gpu, Workspace& workspace,
                     Stream stream) {
    auto [queries, heads, rows, out] = Steps(core, call, workspace);
    const Tensor& keys = call[key_source(call.attributes)];
    const int64_t width = head_features(call.attributes), value_column = keys.shape[-1] - width;
    heads.pack.key.rows = head_rows(keys, value_column - width);
    heads.values = head_rows(keys, value_column);
    if (queries) {
      core.quantise(queries->rows, gpu, stream);
      queries->layer.launch(gpu, stream);
      queries->hand_to(heads);
    } else {
      heads.pack.query.rows = head_rows(call["x"], 0);
      out.gemm.epilogue.gate = modulation_row(call, "gate_row");
    }

    heads.launch(attention_core(core), gpu, stream);
    if (heads.attention.out) {
      core.quantise(rows, gpu, stream);
    } else {
      join_head_scales(heads.attention.nvfp4, stream);
    }

    out.gemm.epilogue.residual = call.data<uint8_t>(queries ? "x" : "residual");
    out.gemm.epilogue.out = bf16_matrix(call["y"]);
    out.launch(gpu, stream);
  }
};

}  // namespace

std::vector<Tactic> tactics() { return gemm_tactics<Projected>(); }

}  // namespace thor_trt::projected_attention
