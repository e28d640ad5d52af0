#pragma once

#include <algorithm>

#include "layers/token_history.h"

namespace thor_trt::sample_tokens {

constexpr int kMaxVocabulary = 1 << 19;
constexpr int kGroup = 64;  // Neighbouring ids, whose best score says whether any of them matters.

enum Status : int32_t { kGoesOn = 1, kEnded = 0, kNotFinite = -1, kNoneAllowed = -2 };

struct Settings {
  float temperature, top_k, top_p, min_p, repetition, presence, frequency;

  constexpr bool penalises() const { return repetition != 1 || presence != 0 || frequency != 0; }
};
constexpr int kSettings = sizeof(Settings) / sizeof(float);

struct Step {
  TokenHistory history;
  int32_t tokens, vocabulary, stop_count;
  const uint16_t* logits;
  const int32_t *input_ids, *lengths, *prompt_lengths, *ends, *stops;
  const Settings* settings;
  const float* uniforms;
  const uint32_t* masks;  // Or null.
  int32_t *drawn, *counts, *status, *next_positions, *next_history;
  uint32_t *ranks, *group_ranks;  // The workspace: [rows, groups, kGroup], and [rows, groups].

  constexpr int rows() const { return history.batch * tokens; }
  constexpr int groups() const { return ceil_div(vocabulary, kGroup); }
  constexpr int mask_words() const { return ceil_div(vocabulary, 32); }
  constexpr int true_rows(int sequence) const {
    if (!history.holds(sequence)) return 0;
    return std::min(std::min(lengths[sequence], tokens),
                    history.capacity - 1 - history.positions[sequence]);
  }
};

// Fills the workspace with the scores after the penalties and the masks.
void score(const Step& step, const Gpu& gpu, Stream stream);
// Gives each true row of `drawn` a token, or a negative Status.
void draw(const Step& step, const Gpu& gpu, Stream stream);
// Writes the outputs.
void accept(const Step& step, const Gpu& gpu, Stream stream);

}  // namespace thor_trt::sample_tokens
