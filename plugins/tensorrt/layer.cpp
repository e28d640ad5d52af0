#include "tensorrt/layer.h"

#include <algorithm>
#include <utility>

#include "core/check/gate.h"
#include "core/check/verdicts.h"
#include "core/error.h"
#include "tensorrt/log.h"

namespace thor_trt::tensorrt {
namespace {

Attributes parse_attributes(const Op& op, const std::string& text) {
  Attributes attributes(op.attributes);
  attributes.set_from_text(text);
  return attributes;
}

}  // namespace

Layer::Layer(std::string name, const Op& op, Attributes attributes)
    : name_(std::move(name)), node_(op, std::move(attributes)), library_build_(kBuildId) {}

Layer::Layer(std::string name, const Op& op, const SavedState& saved)
    : name_(std::move(name)),
      node_(op, parse_attributes(op, saved.attributes)),
      saved_default_tactic_(saved.default_tactic),
      library_build_(saved.library_build),
      grants_(saved.grants) {}

const std::vector<const Tactic*>& Layer::offered_tactics() {
  const std::lock_guard lock(offer_mutex_);
  if (offered_.empty()) {
    const Gpu gpu = current_gpu();
    if (!comes_from_engine()) {
      check_unchecked_tactics(node_, gpu,
                              [](const std::string& text) { log_warning(text.c_str()); });
    }
    std::vector<const Tactic*> offered = thor_trt::offered_tactics(node_, gpu);
    // Or a timing cache could bring back a tactic since banned, or the choice among older kernels.
    timing_cache_id_ = concat(node_.op().name, ';', attributes_text_, ';', kBuildId);
    for (const Tactic* tactic : offered) timing_cache_id_ += concat(';', tactic->name);
    offered_ = std::move(offered);
  }
  return offered_;
}

const std::string& Layer::timing_cache_id() {
  offered_tactics();
  return timing_cache_id_;
}

int64_t Layer::grant_workspace(const std::vector<Tensor>& largest_inputs) {
  if (comes_from_engine()) {
    if (const std::optional<int64_t> granted = grants_.bytes_for(largest_inputs)) return *granted;
    require_same_library();
  }
  int64_t bytes = 0;
  for (const Tactic* tactic : offered_tactics()) {
    bytes = std::max(bytes, node_.workspace_bytes(*tactic, largest_inputs));
  }
  grants_.add(largest_inputs, bytes);
  return bytes;
}

const Tactic& Layer::tactic(int32_t number) {
  if (number == 0) number = saved_default_tactic_;
  return number == 0 ? *offered_tactics().front() : node_.tactic(number);
}

void Layer::launch(int32_t tactic_number, const std::vector<Tensor>& inputs,
                   const std::vector<Tensor>& outputs, void* workspace, Stream stream) {
  const Tactic& chosen = tactic(tactic_number);
  const int64_t needed = node_.workspace_bytes(chosen, inputs);
  const std::optional<int64_t> recorded = grants_.bytes_for(inputs);
  if (!recorded) require_same_library();
  const int64_t granted = recorded.value_or(needed);
  require(needed <= granted, "this library needs ", needed, " bytes of workspace and the engine ",
          "has ", granted, "; build the engine again");
  node_.launch(chosen, inputs, outputs, workspace, granted, stream);
}

SavedState Layer::save() {
  return {attributes_text_, tactic(0).number, grants_.to_words(), library_build_};
}

// TensorRT may save a plugin before it has sized every profile. It still provides what the library
// then asks for, but only that library can know how much this is.
void Layer::require_same_library() const {
  require(library_build_ == kBuildId,
          "the engine comes from another build of the library, and does not record its workspace "
          "for these inputs; build the engine again");
}

}  // namespace thor_trt::tensorrt
