// The one IPluginV3. It translates TensorRT's calls for a Layer and knows no op by name.
#pragma once

#include <NvInferRuntime.h>

#include <memory>
#include <optional>

#include "tensorrt/fields.h"
#include "tensorrt/layer.h"

namespace thor_trt::tensorrt {

class Plugin final : public nvinfer1::IPluginV3,
                     public nvinfer1::IPluginV3OneCore,
                     public nvinfer1::IPluginV3OneBuild,
                     public nvinfer1::IPluginV3OneRuntime {
 public:
  using Range = nvinfer1::DynamicPluginTensorDesc;
  using Description = nvinfer1::PluginTensorDesc;

  explicit Plugin(std::shared_ptr<Layer> layer, int32_t tactic = 0) noexcept;

  nvinfer1::IPluginCapability* getCapabilityInterface(
      nvinfer1::PluginCapabilityType type) noexcept override;
  IPluginV3* clone() noexcept override;

  const char* getPluginName() const noexcept override { return layer_->node().op().name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }

  int32_t getNbOutputs() const noexcept override;
  int32_t getOutputDataTypes(nvinfer1::DataType* output_types, int32_t output_count,
                             const nvinfer1::DataType* input_types,
                             int32_t input_count) const noexcept override;
  int32_t getOutputShapes(const nvinfer1::DimsExprs* inputs, int32_t input_count,
                          const nvinfer1::DimsExprs* shape_inputs, int32_t shape_input_count,
                          nvinfer1::DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override;
  bool supportsFormatCombination(int32_t position, const Range* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override;
  int32_t configurePlugin(const Range* inputs, int32_t input_count, const Range* outputs,
                          int32_t output_count) noexcept override;
  size_t getWorkspaceSize(const Range* inputs, int32_t input_count, const Range* outputs,
                          int32_t output_count) const noexcept override;
  int32_t getNbTactics() noexcept override;
  int32_t getValidTactics(int32_t* tactics, int32_t count) noexcept override;
  const char* getTimingCacheID() noexcept override;
  const char* getMetadataString() noexcept override { return layer_->attributes_text().c_str(); }

  int32_t setTactic(int32_t tactic) noexcept override;
  int32_t onShapeChange(const Description* inputs, int32_t input_count, const Description* outputs,
                        int32_t output_count) noexcept override;
  int32_t enqueue(const Description* input_descriptions, const Description* output_descriptions,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override;
  IPluginV3* attachToContext(nvinfer1::IPluginResourceContext*) noexcept override {
    return clone();
  }
  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override;

 private:
  const Signature& signature() const { return layer_->node().signature(); }
  void require_counts(int32_t input_count, int32_t output_count) const;
  std::vector<Tensor> inputs_at(const Range* inputs, nvinfer1::Dims Range::* bound) const;

  std::shared_ptr<Layer> layer_;
  int32_t tactic_;
  std::optional<SavedFields> saved_;
};

}  // namespace thor_trt::tensorrt
