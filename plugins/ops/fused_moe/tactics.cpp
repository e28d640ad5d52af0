// A few tokens take three GEMV launches. More are sorted by expert for grouped GEMMs.
#include <algorithm>

#include "device/linear.h"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {
namespace {

// Bounds the workspace. Each pass reads the weights again.
constexpr int64_t kTokensPerPass = 8192;

Experts take_experts(const Call& call, const ExpertPorts& ports, int64_t rows,
                     Workspace& workspace) {
  const Format format = format_named(call.attributes.choice(ports.format));
  Experts experts{projection(call, ports.gate_up, format), projection(call, ports.down, format),
                  nullptr};
  experts.hidden = workspace.take(2 * rows * experts.width());
  return experts;
}

struct Steps {
  Steps(const Call& call, Workspace& workspace) {
    moe.x = bf16_matrix(call["x"]);
    moe.norm = {call.data<float>("norm_weight"), call.attributes.real("epsilon")};
    moe.router = bf16_matrix(call["router"]);
    moe.shared_router = call.data<uint8_t>("shared_router");
    moe.top_k = call.attributes.integer("top_k");
    moe.renormalise = call.attributes.integer("renormalise");

    const int64_t tokens = std::min(moe.x.rows, kTokensPerPass), pairs = tokens * moe.top_k;
    moe.routed = take_experts(call, kRoutedPorts, pairs, workspace);
    moe.shared = take_experts(call, kSharedPorts, tokens, workspace);
    moe.logits = workspace.take<float>(tokens * moe.router.rows);
    routing = workspace.take<Routing>(1);
    sorted.normalised = take_matrix(workspace, Format::kBf16, tokens, moe.x.columns);
    sorted.experts = workspace.take<int32_t>(pairs);
    sorted.weights = workspace.take<float>(pairs);
    sorted.shared_weights = workspace.take<float>(tokens);
    sorted.pairs = workspace.take<int32_t>(pairs);
    sorted.tiles = workspace.take<Tile>(most_tiles(tokens, moe.top_k, moe.router.rows));
    sorted.outputs = workspace.take(pairs * moe.x.row_bytes());
    sorted.shared_outputs = workspace.take(tokens * moe.x.row_bytes());
  }

  Moe moe{};
  Routing* routing;
  Sorted sorted{};
};

void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  auto [moe, routing, sorted] = Steps(call, workspace);
  moe.y = call.data<uint8_t>("y");
  if (suits_decode(moe)) {
    Gemv scores;
    scores.x = moe.x;
    scores.norm = moe.norm;
    scores.normalised = sorted.normalised.data;
    scores.projection.weight = moe.router;
    scores.out_is_float = true;
    scores.out = moe.logits;
    gemv(scores, gpu, stream);
    return decode(moe, scores.normalised, routing, gpu, stream);
  }

  for (int64_t left = moe.x.rows; left > 0; left -= moe.x.rows) {
    moe.x.rows = sorted.normalised.rows = std::min(left, kTokensPerPass);
    QuantiseRows rows;
    rows.x = moe.x.data;
    rows.norm = rms_norm(call);
    rows.out = sorted.normalised;
    quantise_rows(rows, gpu, stream);
    score_experts(moe, sorted, stream);
    sort_by_expert(moe, sorted, stream);
    run_experts(moe, sorted, stream);
    combine_experts(moe, sorted, stream);
    moe.x.data += moe.x.rows * moe.x.row_bytes();
    moe.y += moe.x.rows * moe.x.row_bytes();
  }
}

}  // namespace

std::vector<Tactic> tactics() {
  return {{kPortableTactic, "portable", refuses_before_ampere,
           [](const Attributes&) { return "bf16"; },
           [](const Call& call, Workspace& workspace) { Steps(call, workspace); }, launch}};
}

}  // namespace thor_trt::fused_moe
