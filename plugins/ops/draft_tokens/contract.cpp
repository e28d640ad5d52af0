#include <algorithm>

#include "ops/draft_tokens/draft_tokens.h"

namespace thor_trt {
namespace {

constexpr int kPositionsInput = 1;

Signature signature(const Attributes& attributes) {
  const int32_t drafts = attributes.integer("drafts");
  require(drafts >= 0 && drafts < kMaxStepTokens, "drafts is ", drafts, "; it must be 0 to ",
          kMaxStepTokens - 1);
  Signature ports;
  for (const char* name : {"history", "positions", "slots", "status", "ends"})
    ports.inputs.push_back({name, DType::kInt32});
  if (attributes.choice("source") == "given") ports.inputs.push_back({"guesses", DType::kInt32});
  for (const char* name : {"input_ids", "lengths", "matches"})
    ports.outputs.push_back({name, DType::kInt32});
  return ports;
}

std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         ShapeAlgebra& algebra) {
  const SymbolicShape& batch = inputs[kPositionsInput];
  return {{batch[0], algebra.constant(1 + attributes.integer("drafts"))}, batch, batch};
}

void check(const Call& call) {
  const int64_t batch = check_history(call);
  call.require_shape("status", {batch});
  if (const Tensor* guesses = call.find("guesses")) {
    const Shape& shape = guesses->shape;
    const int32_t least = std::max(1, call.attributes.integer("drafts"));
    require(shape.rank == 2 && shape[0] >= least && shape[1] == batch, "guesses is ", shape,
            "; it must be [at least ", least, ", ", batch, "]");
  }
}

const char* arithmetic(const Attributes&) { return "exact"; }

void reserve(const Call&, Workspace&) {}

void launch(const Call& call, const Gpu& gpu, Workspace&, Stream stream) {
  draft_tokens::launch_portable(
      {describe_history(call), call.attributes.integer("drafts"), call.data<int32_t>("status"),
       call.data<int32_t>("ends"), call.data<int32_t>("guesses"), call.data<int32_t>("input_ids"),
       call.data<int32_t>("lengths"), call.data<int32_t>("matches")},
      gpu, stream);
}

}  // namespace

const Op& draft_tokens_op() {
  const Tactic portable{kPortableTactic, "portable", refuses_before_ampere,
                        arithmetic,      reserve,    launch};
  static const Op op{"DraftTokens", {{"drafts", 0}, {"source", "lookup", {"lookup", "given"}}},
                     signature,     output_shapes,
                     check,         {portable}};
  return op;
}

}  // namespace thor_trt
