// y = x + sum(p * expert(h)) + sigmoid(shared_router @ h) * shared(h), where h = rms_norm(x)
#pragma once

#include "device/gemv/gemv.h"
#include "layers/linear_contract.h"

namespace thor_trt::fused_moe {

constexpr int kMaxExperts = 1024, kMaxTopK = 16;

struct ExpertPorts {
  const char* format;  // An attribute.
  WeightPorts gate_up, down;
};

inline constexpr ExpertPorts kRoutedPorts{
    "expert_format",
    {"gate_up_weight", "gate_up_block_scales", "gate_up_global_scales", ""},
    {"down_weight", "down_block_scales", "down_global_scales", ""}};
inline constexpr ExpertPorts kSharedPorts{
    "shared_format",
    {"shared_gate_up_weight", "shared_gate_up_block_scales", "shared_gate_up_global_scales", ""},
    {"shared_down_weight", "shared_down_block_scales", "shared_down_global_scales", ""}};

std::vector<Tactic> tactics();

struct Experts {
  Projection gate_up, down;
  uint8_t* hidden;  // Workspace: BF16, one row for each token of each expert.

  constexpr int width() const { return down.weight.columns; }
};

// What both paths take. A pair is a token and one of its choices: token * top_k + choice.
struct Moe {
  Matrix x;
  RmsNorm norm;
  Matrix router;
  const uint8_t* shared_router;
  Experts routed, shared;
  int top_k;
  bool renormalise;
  float* logits;  // Workspace: [tokens, experts].
  uint8_t* y;
};

constexpr int kSharedExpert = -1, kGroupTokens = 8;

// The decode path's choices, grouped by expert. An expert with many tokens has several groups.
// The hidden rows are numbered in the groups' order, so the shared expert's come first.
struct alignas(16) Routing {
  struct alignas(16) Group {
    int32_t expert;
    uint16_t first_row, rows;
    uint8_t tokens[kGroupTokens];
  };
  int32_t count;
  Group groups[kGemvRows * (1 + kMaxTopK)];
};

// What each token adds up.
struct alignas(16) Terms {
  float weights[kGemvRows][1 + kMaxTopK];  // The shared expert's, then each choice's.
  uint16_t rows[kGemvRows][kMaxTopK];      // Each choice's hidden row.
};

// From the first of the decode path's kernels to the second.
struct Handover {
  Routing routing;
  Terms terms;
};

// How many of these tokens, which are at most kGemvRows, fit shared memory at once. It may be 0.
int decode_tokens(Moe moe);
// Needs `moe.logits`, and rms_norm(x) in BF16.
void decode(const Moe& moe, const uint8_t* normalised, Handover* handover, const Gpu& gpu,
            Stream stream);

// Up to kTileTokens of one expert's hidden rows.
constexpr int kTileTokens = 64;
struct Tile {
  int32_t expert, first_row, rows;
};

// How a prefill arranges the routed hidden rows, which are sorted by expert.
enum class Layout {
  kPlain,
  kAligned,  // Thor's: a tile ends where an expert or a block of kAlignedTileRows does.
  kPadded,   // Hopper's: an expert starts at a multiple of kGroupRows. See grouped_sm90.cu.
};
constexpr int kAlignedTileRows = 128, kGroupRows = 8;

constexpr int shared_tiles(int64_t tokens) { return ceil_div(tokens, kTileTokens); }  // They lead.

constexpr int64_t most_tiles(int64_t tokens, int top_k, int64_t experts) {
  const int64_t pairs = tokens * top_k;
  return shared_tiles(tokens) + pairs / kTileTokens + (pairs < experts ? pairs : experts);
}

constexpr int64_t most_rows(Layout layout, int64_t pairs, int64_t experts) {
  if (layout != Layout::kPadded) return pairs;
  return round_up(pairs + (kGroupRows - 1) * (pairs < experts ? pairs : experts), kGroupRows);
}

// Atomics on one line of the cache take turns, so each has its own.
struct alignas(128) Counter {
  int32_t value;
};

// The prefill path's workspace.
struct Sorted {
  Layout layout;
  Matrix normalised;
  uint8_t* crossed;                 // Only if padded: the same, in another order.
  Counter* counts;                  // Of each expert's tokens.
  int32_t *experts, *rows;          // For each pair: its expert, and its routed hidden row.
  float *weights, *shared_weights;  // For each pair, and each token.
  int32_t* tokens;                  // For each routed hidden row.
  Tile* tiles;
  int32_t* routed_tiles;  // How many follow the shared expert's.
  // Only if padded, and zero at first: the jobs that are taken, and each tile's finished warps.
  int32_t *taken_jobs, *progress;
  uint8_t *outputs, *shared_outputs;  // BF16, for each routed hidden row and each token.
};

// The prefill path's steps, in order.
void normalise_tokens(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream);
void score_experts(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream);
void sort_by_expert(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream);
// With aligned tiles, only the shared expert.
void run_experts(const Moe& moe, const Sorted& sorted, Stream stream);
void combine_experts(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream);

// In place of `score_experts`, for an even number of experts.
void score_experts_sm90(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream);
// In place of `run_experts`, for the padded layout.
void run_experts_sm90(const Moe& moe, const Sorted& sorted, const Gpu& gpu, Stream stream);

// One row for each routed hidden row, in the routed experts' format.
struct QuantisedRows {
  Matrix matrix;
  float* scales;
};

// The routed experts on Thor's tensor cores: into the hidden rows, and from them into the outputs.
void gate_up_sm110(const Moe& moe, const Sorted& sorted, const QuantisedRows& rows, const Gpu& gpu,
                   Stream stream);
void down_sm110(const Moe& moe, const Sorted& sorted, const QuantisedRows& rows, const Gpu& gpu,
                Stream stream);

}  // namespace thor_trt::fused_moe
