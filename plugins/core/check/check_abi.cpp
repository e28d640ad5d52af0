// What `thor-trt selftest` and `engines build` need from the library. Not part of the C ABI.
// Text that a function gives lives until the thread's next call.
#include <cstring>

#include "core/check/comparison.h"
#include "core/check/gate.h"
#include "core/check/trial.h"
#include "core/error.h"
#include "core/guarded.h"
#include "core/handle.h"
#include "core/text.h"

using namespace thor_trt;

namespace {

template <class Body>
int answer(const char** text, Body body) {
  static thread_local std::string kept;
  return guarded([&] { *text = (kept = body()).c_str(); });
}

// The caller has a dense host buffer for each tensor.
void copy_out(const std::vector<HostTensor>& tensors, void* const* targets) {
  for (const HostTensor& tensor : tensors) {
    std::memcpy(*targets++, tensor.bytes.data(), tensor.bytes.size());
  }
}

std::vector<HostTensor> copy_in(const std::vector<Tensor>& like, const uint8_t* const* sources) {
  std::vector<HostTensor> tensors;
  for (const Tensor& tensor : like) {
    const uint8_t* first = *sources++;
    tensors.push_back({tensor.dtype,
                       tensor.shape,
                       {first, first + tensor.shape.volume() * dtype_bytes(tensor.dtype)}});
  }
  return tensors;
}

}  // namespace

extern "C" {

int thor_trt_internal_open_device() {
  return guarded([] { select_device(current_device()); });
}

// Two lines: what verdicts are stored by, and where.
int thor_trt_internal_verdict_place(const char** text) {
  return answer(text, [] { return verdict_subject() + '\n' + verdict_folder(); });
}

// A line for each tactic: its state, a space, and the reason.
int thor_trt_internal_standings(const thor_trt_node* handle, const char** text) {
  return answer(text, [&] {
    constexpr const char* kStates[] = {"offered", "spare", "unchecked", "failed", "unavailable"};
    const auto line = [&](const Standing& one) {
      return concat(kStates[static_cast<int>(one.state)], ' ', one.reason);
    };
    return join(standings(handle->node, current_gpu()), line, "\n");
  });
}

// A line for each case of the node's op: all its attributes.
int thor_trt_internal_cases(const thor_trt_node* handle, const char** text) {
  return answer(text, [&] {
    const auto line = [](const Node& one) { return one.attributes().to_text(); };
    return join(cases_of(handle->node.op()), line, "\n");
  });
}

int thor_trt_internal_judge(const thor_trt_node* handle, int32_t tactic, int32_t* passed,
                            const char** detail) {
  return answer(detail, [&] {
    const Verdict verdict = judge(handle->node, handle->node.tactic(tactic));
    *passed = verdict.passed;
    return verdict.detail;
  });
}

int thor_trt_internal_store(const thor_trt_node* handle, int32_t tactic, int32_t passed,
                            const char* detail) {
  return guarded([&] {
    store_verdict(handle->node.op(), handle->node.tactic(tactic), {passed != 0, detail});
  });
}

int thor_trt_internal_time(const thor_trt_node* handle, int32_t tactic, float* milliseconds) {
  return guarded(
      [&] { *milliseconds = milliseconds_of(handle->node, handle->node.tactic(tactic)); });
}

// JSON: the shape of each input of the sample for checks or for timing.
int thor_trt_internal_sample_shapes(const thor_trt_node* handle, int32_t for_timing,
                                    const char** text) {
  return answer(text, [&] {
    const auto shape = [](const Tensor& tensor) { return concat(tensor.shape); };
    const Purpose purpose = for_timing ? Purpose::kTime : Purpose::kCheck;
    return concat('[', join(describe_inputs(handle->node, purpose), shape), ']');
  });
}

int thor_trt_internal_sample(const thor_trt_node* handle, void* const* inputs) {
  return guarded([&] { copy_out(draw_inputs(handle->node, Purpose::kCheck), inputs); });
}

int thor_trt_internal_run_sample(const thor_trt_node* handle, int32_t tactic,
                                 void* const* outputs) {
  return guarded([&] {
    const Node& node = handle->node;
    copy_out(run_once(node, node.tactic(tactic), draw_inputs(node, Purpose::kCheck)), outputs);
  });
}

// Fails unless `actual`, in the arithmetic of `tactic`, matches `expected`, in that of `portable`.
int thor_trt_internal_compare(const thor_trt_node* handle, int32_t tactic,
                              const uint8_t* const* actual, const uint8_t* const* expected,
                              double* error) {
  return guarded([&] {
    const Node& node = handle->node;
    const std::vector<Tensor> outputs =
        node.describe_outputs(describe_inputs(node, Purpose::kCheck));
    *error = require_match(node, node.tactic(tactic), draw_inputs(node, Purpose::kCheck),
                           copy_in(outputs, actual), copy_in(outputs, expected));
  });
}
}
