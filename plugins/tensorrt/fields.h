// Plugin fields: a node's attributes as the parser gives them, and what an engine stores.
#pragma once

#include <NvInferRuntime.h>

#include <array>
#include <string>
#include <vector>

#include "core/op.h"

namespace thor_trt::tensorrt {

// The parser passes on only the attributes that are named here.
std::vector<nvinfer1::PluginField> declare_attributes(const Op& op);

Attributes read_attributes(const Op& op, const nvinfer1::PluginFieldCollection& fields);

struct SavedState {
  std::string attributes;      // Attributes::to_text.
  int32_t default_tactic = 0;  // What TensorRT's tactic 0 stands for.
  std::vector<int64_t> grants;
  std::string library_build;  // The kBuildId of the library that sized the workspace.
};

// Throws Error for fields that are damaged or have another format version.
SavedState read_saved_state(const nvinfer1::PluginFieldCollection& fields);

// Owns all that its collection points to.
class SavedFields {
 public:
  explicit SavedFields(SavedState state);
  SavedFields(const SavedFields&) = delete;
  SavedFields& operator=(const SavedFields&) = delete;

  const nvinfer1::PluginFieldCollection* collection() const { return &collection_; }

 private:
  SavedState state_;
  std::array<nvinfer1::PluginField, 5> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace thor_trt::tensorrt
