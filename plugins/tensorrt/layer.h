// What all clones of one plugin share: the node, its tactics and its workspace.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "core/node.h"
#include "tensorrt/fields.h"
#include "tensorrt/grants.h"

namespace thor_trt::tensorrt {

// Thread-safe. Every method throws Error.
class Layer {
 public:
  Layer(std::string name, const Op& op, Attributes attributes);
  Layer(std::string name, const Op& op, const SavedState& saved);

  const std::string& name() const { return name_; }
  const Node& node() const { return node_; }
  const std::string& attributes_text() const { return attributes_text_; }

  // These three need a GPU, which parsing does not. The first call may check unproven tactics.
  const std::vector<const Tactic*>& offered_tactics();
  const std::string& timing_cache_id();
  // Records and returns the workspace that serves every offered tactic up to these inputs. A layer
  // from an engine answers as it did in the build.
  int64_t grant_workspace(const std::vector<Tensor>& largest_inputs);

  // Tactic 0 is the first that was offered when the engine was built.
  const Tactic& tactic(int32_t number);

  void launch(int32_t tactic_number, const std::vector<Tensor>& inputs,
              const std::vector<Tensor>& outputs, void* workspace, Stream stream);

  SavedState save();

 private:
  bool comes_from_engine() const { return saved_default_tactic_ != 0; }
  void require_same_library() const;

  const std::string name_;
  const Node node_;
  const std::string attributes_text_ = node_.attributes().to_text();
  const int32_t saved_default_tactic_ = 0;
  const std::string library_build_;
  Grants grants_;

  std::mutex offer_mutex_;
  std::vector<const Tactic*> offered_;
  std::string timing_cache_id_;
};

}  // namespace thor_trt::tensorrt
