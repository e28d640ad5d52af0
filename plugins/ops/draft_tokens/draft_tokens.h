#pragma once

#include "layers/token_history.h"

namespace thor_trt::draft_tokens {

constexpr int kShortestMatch = 3, kLongestMatch = 8;

struct Args {
  TokenHistory history;
  int32_t drafts;
  const int32_t *status, *ends;
  const int32_t* guesses;  // Null if they are looked up.
  int32_t *input_ids, *lengths, *matches;
};

void launch_portable(const Args& args, const Gpu& gpu, Stream stream);

}  // namespace thor_trt::draft_tokens
