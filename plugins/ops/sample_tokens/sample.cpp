#include "core/check/sample.h"

#include <cstring>

#include "ops/sample_tokens/sample_tokens.h"

namespace thor_trt {
namespace {

void write_settings(Bytes& bytes) {
  const sample_tokens::Settings settings{0.7f, 20, 0.8f, 0.01f, 1.1f, 0.5f, 0.25f};
  std::memcpy(bytes.data(), &settings, sizeof(settings));
}

// A step with three drafts, after 77 tokens.
Sample describe(const Attributes&, Purpose purpose) {
  const int64_t tokens = 4, vocabulary = purpose == Purpose::kTime ? 151936 : 5003;
  const Fill ids = Fill::uniform(0, vocabulary - 1);
  return {{"logits", {1, tokens, vocabulary}, Fill::normal(2)},
          {"input_ids", {1, tokens}, ids},
          {"lengths", {1}, Fill::constant(tokens)},
          {"positions", {1}, Fill::constant(77)},
          {"slots", {1}, Fill::constant(1)},
          {"history", {3, 100}, ids},
          {"prompt_lengths", {1}, Fill::constant(50)},
          {"ends", {1}, Fill::constant(100)},
          {"stops", {1, 2}, ids},
          {"settings", {1, sample_tokens::kSettings}, Fill::constant(0), write_settings},
          {"uniforms", {1, tokens}, Fill::uniform(0, 1)},
          {"masks", {1, tokens, ceil_div(vocabulary, 32)}, Fill::uniform(0, 1 << 23)}};
}

}  // namespace

const Samples& sample_tokens_samples() {
  static const Samples samples{describe, {"", "has_mask=1"}};
  return samples;
}

}  // namespace thor_trt
