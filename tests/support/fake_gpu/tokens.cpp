#include <initializer_list>

#include "fake_gpu.h"
#include "ops/draft_tokens/draft_tokens.h"
#include "ops/sample_tokens/sample_tokens.h"

namespace thor_trt {
namespace {

using namespace fake_gpu;

int64_t pool_bytes(const TokenHistory& history) {
  return int64_t{4} * history.pool * history.capacity;
}

void read_history(const TokenHistory& history) {
  read(history.tokens, pool_bytes(history));
  for (const int32_t* each : {history.slots, history.positions}) read(each, 4 * history.batch);
}

int64_t group_bytes(const sample_tokens::Step& step) {
  return int64_t{4} * step.rows() * step.groups();
}

}  // namespace

void sample_tokens::score(const Step& step, const Gpu&, Stream) {
  count_launch();
  read_history(step.history);
  read(step.logits, int64_t{2} * step.rows() * step.vocabulary);
  read(step.masks, int64_t{4} * step.rows() * step.mask_words());
  read(step.settings, sizeof(Settings) * step.history.batch);
  for (const int32_t* each : {step.lengths, step.prompt_lengths})
    read(each, 4 * step.history.batch);
  write(step.ranks, group_bytes(step) * kGroup);
  write(step.group_ranks, group_bytes(step));
}

void sample_tokens::draw(const Step& step, const Gpu&, Stream) {
  count_launch();
  read(step.ranks, group_bytes(step) * kGroup);
  read(step.group_ranks, group_bytes(step));
  read(step.uniforms, 4 * step.rows());
  write(step.drawn, 4 * step.rows());
}

void sample_tokens::accept(const Step& step, const Gpu&, Stream) {
  count_launch();
  read(step.input_ids, 4 * step.rows());
  read(step.ends, 4 * step.history.batch);
  read(step.stops, int64_t{4} * step.history.batch * step.stop_count);
  for (int32_t* each : {step.counts, step.status, step.next_positions})
    write(each, 4 * step.history.batch);
  write(step.next_history, pool_bytes(step.history), 4 * step.rows());
}

void draft_tokens::launch_portable(const Args& args, const Gpu&, Stream) {
  const int64_t each = 4 * args.history.batch;
  count_launch();
  read_history(args.history);
  read(args.status, each);
  read(args.ends, each);
  read(args.guesses, each * args.drafts);
  write(args.input_ids, each * (1 + args.drafts));
  write(args.lengths, each);
  write(args.matches, each);
}

}  // namespace thor_trt
