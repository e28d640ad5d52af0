#include "tensorrt/layer.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/gate.h"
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
    : name_(std::move(name)), node_(op, std::move(attributes)) {}

Layer::Layer(std::string name, const Op& op, const SavedState& saved)
    : name_(std::move(name)),
      node_(op, parse_attributes(op, saved.attributes)),
      saved_default_tactic_(saved.default_tactic),
      grants_(saved.grants) {}

const std::vector<const Tactic*>& Layer::offered_tactics() {
  const std::lock_guard lock(offer_mutex_);
  if (offered_.empty()) {
    const Gpu gpu = current_gpu();
    if (saved_default_tactic_ == 0) {  // Otherwise it comes from an engine, and this is run time.
      check_unchecked_tactics(node_, gpu,
                              [](const std::string& text) { log_warning(text.c_str()); });
    }
    std::vector<const Tactic*> offered = thor_trt::offered_tactics(node_, gpu);
    // The offer is part of the key, or a timing cache could bring back a tactic since banned.
    timing_cache_id_ = concat(node_.op().name, ';', attributes_text_);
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
  const int64_t granted = grants_.bytes_for(inputs);
  const int64_t needed = node_.workspace_bytes(chosen, inputs);
  require(needed <= granted, "this library needs ", needed, " bytes of workspace and the engine ",
          "has ", granted, "; build the engine again");
  node_.launch(chosen, inputs, outputs, workspace, granted, stream);
}

SavedState Layer::save() { return {attributes_text_, tactic(0).number, grants_.to_words()}; }

}  // namespace thor_trt::tensorrt
