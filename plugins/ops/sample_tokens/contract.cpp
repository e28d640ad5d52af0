#include "core/workspace.h"
#include "device/base/copy.h"
#include "ops/sample_tokens/sample_tokens.h"

namespace thor_trt {
namespace sample_tokens {
namespace {

constexpr int kIdsInput = 1, kPositionsInput = 3, kHistoryInput = 5;

Signature signature(const Attributes& attributes) {
  const int32_t has_mask = attributes.integer("has_mask");
  require(has_mask == 0 || has_mask == 1, "has_mask is ", has_mask, "; it must be 0 or 1");
  Signature ports{{{"logits", DType::kBFloat16}}, {}};
  for (const char* name :
       {"input_ids", "lengths", "positions", "slots", "history", "prompt_lengths", "ends", "stops"})
    ports.inputs.push_back({name, DType::kInt32});
  for (const char* name : {"settings", "uniforms"}) ports.inputs.push_back({name, DType::kFloat32});
  if (has_mask) ports.inputs.push_back({"masks", DType::kInt32});
  for (const char* name : {"tokens", "counts", "status", "next_positions", "next_history"})
    ports.outputs.push_back({name, DType::kInt32});
  return ports;
}

std::vector<SymbolicShape> output_shapes(const Attributes&,
                                         const std::vector<SymbolicShape>& inputs, ShapeAlgebra&) {
  const SymbolicShape& batch = inputs[kPositionsInput];
  return {inputs[kIdsInput], batch, batch, batch, inputs[kHistoryInput]};
}

void check(const Call& call) {
  const int64_t batch = check_history(call);
  const Shape &logits = call["logits"].shape, &stops = call["stops"].shape;
  require(logits.rank == 3 && logits[0] == batch && logits[1] >= 1 && logits[1] <= kMaxStepTokens &&
              logits[2] >= 1 && logits[2] <= kMaxVocabulary,
          "logits is ", logits, "; it must be [", batch, ", 1 to ", kMaxStepTokens,
          " tokens, 1 to ", kMaxVocabulary, " ids]");
  require(stops.rank == 2 && stops[0] == batch && stops[1] >= 1 && stops[1] <= kMaxVocabulary,
          "stops is ", stops, "; it must be [", batch, ", 1 to ", kMaxVocabulary, " ids]");
  call.require_shape("input_ids", {batch, logits[1]});
  call.require_shape("uniforms", {batch, logits[1]});
  call.require_shape("lengths", {batch});
  call.require_shape("prompt_lengths", {batch});
  call.require_shape("settings", {batch, kSettings});
  if (call.find("masks")) call.require_shape("masks", {batch, logits[1], ceil_div(logits[2], 32)});
}

const char* arithmetic(const Attributes&) { return "exact"; }

Step describe(const Call& call, Workspace& workspace) {
  Step step;
  step.history = describe_history(call);
  step.tokens = static_cast<int32_t>(call["logits"].shape[1]);
  step.vocabulary = static_cast<int32_t>(call["logits"].shape[2]);
  step.stop_count = static_cast<int32_t>(call["stops"].shape[1]);
  step.logits = call.data<uint16_t>("logits");
  step.input_ids = call.data<int32_t>("input_ids");
  step.lengths = call.data<int32_t>("lengths");
  step.prompt_lengths = call.data<int32_t>("prompt_lengths");
  step.ends = call.data<int32_t>("ends");
  step.stops = call.data<int32_t>("stops");
  step.settings = call.data<Settings>("settings");
  step.uniforms = call.data<float>("uniforms");
  step.masks = call.data<uint32_t>("masks");
  step.drawn = call.data<int32_t>("tokens");
  step.counts = call.data<int32_t>("counts");
  step.status = call.data<int32_t>("status");
  step.next_positions = call.data<int32_t>("next_positions");
  step.next_history = call.data<int32_t>("next_history");
  const int64_t groups = int64_t{step.rows()} * step.groups();
  step.ranks = workspace.take<uint32_t>(groups * kGroup);
  step.group_ranks = workspace.take<uint32_t>(groups);
  return step;
}

void reserve(const Call& call, Workspace& workspace) { describe(call, workspace); }

void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  const Step step = describe(call, workspace);
  copy_unless_same(step.next_history, step.history.tokens, 4 * call["history"].shape.volume(), gpu,
                   stream);
  score(step, gpu, stream);
  draw(step, gpu, stream);
  accept(step, gpu, stream);
}

}  // namespace
}  // namespace sample_tokens

const Op& sample_tokens_op() {
  using namespace sample_tokens;
  const Tactic portable{kPortableTactic, "portable", refuses_before_ampere,
                        arithmetic,      reserve,    launch};
  static const Op op{"SampleTokens", {{"has_mask", 0}}, signature, output_shapes,
                     check,          {portable}};
  return op;
}

}  // namespace thor_trt
