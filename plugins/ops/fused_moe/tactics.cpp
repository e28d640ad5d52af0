// A few tokens take three GEMV launches. More are sorted by expert for grouped GEMMs.
#include <algorithm>

#include "layers/linear.h"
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

// An expert's matrices must start on whole tiles of block scales. The definition has the same rule.
bool suits_tensor_cores(const Moe& moe) {
  return moe.routed.down.weight.format != Format::kBf16 && moe.x.rows > kGemvRows &&
         moe.x.columns % kScaleTileRows == 0 && moe.routed.width() % kScaleTileRows == 0;
}

struct Steps {
  Steps(bool thor, const Call& call, Workspace& workspace) {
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
    handover = workspace.take<Handover>(1);
    sorted.normalised = take_matrix(workspace, Format::kBf16, tokens, moe.x.columns);
    sorted.experts = workspace.take<int32_t>(pairs);
    sorted.weights = workspace.take<float>(pairs);
    sorted.shared_weights = workspace.take<float>(tokens);
    sorted.pairs = workspace.take<int32_t>(pairs);
    sorted.tiles = workspace.take<Tile>(most_tiles(tokens, moe.top_k, moe.router.rows));
    sorted.outputs = workspace.take(pairs * moe.x.row_bytes());
    sorted.shared_outputs = workspace.take(tokens * moe.x.row_bytes());
    if (!thor || !suits_tensor_cores(moe)) return;

    const Format format = moe.routed.down.weight.format;
    sorted.routed_tiles = workspace.take<int32_t>(1);
    sorted.tokens = workspace.take<int32_t>(pairs);
    inputs = {take_matrix(workspace, format, pairs, moe.x.columns), workspace.take<float>(pairs)};
    hidden = {take_matrix(workspace, format, pairs, moe.routed.width()),
              workspace.take<float>(pairs)};
  }

  Moe moe{};
  Handover* handover;
  Sorted sorted{};
  QuantisedRows inputs{}, hidden{};
};

void run_routed_sm110(const Moe& moe, const Sorted& sorted, QuantisedRows inputs,
                      QuantisedRows hidden, const Gpu& gpu, Stream stream) {
  const auto quantise = [&](const uint8_t* x, const int32_t* source_rows, QuantisedRows& target) {
    target.matrix.rows = moe.x.rows * moe.top_k;
    QuantiseRows rows;
    rows.x = x;
    rows.source_rows = source_rows;
    rows.out = target.matrix;
    rows.row_scales = target.scales;
    quantise_rows_sm110(rows, gpu, stream);
  };
  quantise(sorted.normalised.data, sorted.tokens, inputs);
  gate_up_sm110(moe, sorted, inputs, gpu, stream);
  quantise(moe.routed.hidden, nullptr, hidden);
  down_sm110(moe, sorted, hidden, gpu, stream);
}

void skip_tokens(Moe& moe) {
  moe.x.data += moe.x.rows * moe.x.row_bytes();
  moe.y += moe.x.rows * moe.x.row_bytes();
}

void decode_in_passes(Moe moe, int per_pass, uint8_t* normalised, Handover* handover,
                      const Gpu& gpu, Stream stream) {
  for (int64_t left = moe.x.rows; left > 0; left -= moe.x.rows) {
    moe.x.rows = std::min<int64_t>(left, per_pass);
    Gemv scores;
    scores.x = moe.x;
    scores.norm = moe.norm;
    scores.normalised = normalised;
    scores.projection.weight = moe.router;
    scores.out_is_float = true;
    scores.out = moe.logits;
    gemv(scores, gpu, stream);
    decode(moe, normalised, handover, gpu, stream);
    skip_tokens(moe);
  }
}

template <bool kThor>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  auto [moe, handover, sorted, inputs, hidden] = Steps(kThor, call, workspace);
  moe.y = call.data<uint8_t>("y");
  if (const int per_pass = suits_gemv(moe.x) ? decode_tokens(moe) : 0) {
    return decode_in_passes(moe, per_pass, sorted.normalised.data, handover, gpu, stream);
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
    if (sorted.routed_tiles) run_routed_sm110(moe, sorted, inputs, hidden, gpu, stream);
    combine_experts(moe, sorted, stream);
    skip_tokens(moe);
  }
}

}  // namespace

std::vector<Tactic> tactics() {
  return {
      {kSm110Tactic, "sm110", refuses_all_but_thor,
       [](const Attributes& attributes) {
         return sm110_core<0>().arithmetic(format_named(attributes.choice(kRoutedPorts.format)));
       },
       [](const Call& call, Workspace& workspace) { Steps(true, call, workspace); }, launch<true>,
       /*unproven=*/true},
      {kPortableTactic, "portable", refuses_before_ampere, [](const Attributes&) { return "bf16"; },
       [](const Call& call, Workspace& workspace) { Steps(false, call, workspace); },
       launch<false>}};
}

}  // namespace thor_trt::fused_moe
