#include "tensorrt/plugin.h"

#include <utility>

#include "tensorrt/convert.h"
#include "tensorrt/log.h"

namespace thor_trt::tensorrt {
namespace {

void require_type(const Port& port, nvinfer1::DataType type) {
  require(type == to_tensorrt(port.dtype), port.name, " must be ", dtype_name(port.dtype),
          "; build the graph as exported, strongly typed");
}

Tensor describe(const Port& port, nvinfer1::DataType type, const nvinfer1::Dims& dims,
                const void* data) {
  require_type(port, type);
  return {const_cast<void*>(data), port.dtype, to_shape(dims)};
}

std::vector<Tensor> tensors_of(const std::vector<Port>& ports,
                               const Plugin::Description* descriptions, const void* const* data) {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < ports.size(); ++i) {
    tensors.push_back(describe(ports[i], descriptions[i].type, descriptions[i].dims, data[i]));
  }
  return tensors;
}

}  // namespace

Plugin::Plugin(std::shared_ptr<Layer> layer, int32_t tactic) noexcept
    : layer_(std::move(layer)), tactic_(tactic) {}

nvinfer1::IPluginCapability* Plugin::getCapabilityInterface(
    nvinfer1::PluginCapabilityType type) noexcept {
  switch (type) {
    case nvinfer1::PluginCapabilityType::kCORE:
      return static_cast<nvinfer1::IPluginV3OneCore*>(this);
    case nvinfer1::PluginCapabilityType::kBUILD:
      return static_cast<nvinfer1::IPluginV3OneBuild*>(this);
    case nvinfer1::PluginCapabilityType::kRUNTIME:
      return static_cast<nvinfer1::IPluginV3OneRuntime*>(this);
  }
  return nullptr;
}

nvinfer1::IPluginV3* Plugin::clone() noexcept {
  return guarded<IPluginV3*>(layer_->name(), nullptr, [&] { return new Plugin(layer_, tactic_); });
}

int32_t Plugin::getNbOutputs() const noexcept {
  return static_cast<int32_t>(signature().outputs.size());
}

int32_t Plugin::getOutputDataTypes(nvinfer1::DataType* output_types, int32_t output_count,
                                   const nvinfer1::DataType* input_types,
                                   int32_t input_count) const noexcept {
  return status_of(layer_->name(), [&] {
    require_counts(input_count, output_count);
    for (int32_t i = 0; i < input_count; ++i) require_type(signature().inputs[i], input_types[i]);
    for (int32_t i = 0; i < output_count; ++i) {
      output_types[i] = to_tensorrt(signature().outputs[i].dtype);
    }
  });
}

int32_t Plugin::getOutputShapes(const nvinfer1::DimsExprs* inputs, int32_t input_count,
                                const nvinfer1::DimsExprs*, int32_t shape_input_count,
                                nvinfer1::DimsExprs* outputs, int32_t output_count,
                                nvinfer1::IExprBuilder& builder) noexcept {
  return status_of(layer_->name(), [&] {
    require(shape_input_count == 0, "the node has shape inputs, and the plugin takes none");
    require_counts(input_count, output_count);
    std::vector<SymbolicShape> shapes;
    for (int32_t i = 0; i < input_count; ++i) {
      shapes.push_back(ExpressionAlgebra::to_symbolic(inputs[i]));
    }
    ExpressionAlgebra algebra(builder);
    const std::vector<SymbolicShape> results = layer_->node().output_shapes(shapes, algebra);
    for (int32_t i = 0; i < output_count; ++i) {
      outputs[i] = ExpressionAlgebra::to_expressions(results.at(i));
    }
  });
}

bool Plugin::supportsFormatCombination(int32_t position, const Range* tensors, int32_t input_count,
                                       int32_t output_count) noexcept {
  return guarded(layer_->name(), false, [&] {
    require_counts(input_count, output_count);
    require(0 <= position && position < input_count + output_count, "no tensor ", position);
    const Port& port = position < input_count ? signature().inputs[position]
                                              : signature().outputs[position - input_count];
    const Description& tensor = tensors[position].desc;
    return tensor.format == nvinfer1::TensorFormat::kLINEAR &&
           tensor.type == to_tensorrt(port.dtype);
  });
}

int32_t Plugin::configurePlugin(const Range* inputs, int32_t input_count, const Range*,
                                int32_t output_count) noexcept {
  return status_of(layer_->name(), [&] {
    require_counts(input_count, output_count);
    layer_->node().describe_outputs(inputs_at(inputs, &Range::min));
    layer_->node().describe_outputs(inputs_at(inputs, &Range::opt));
    // getWorkspaceSize will do the same, but has no way to fail the build.
    layer_->grant_workspace(inputs_at(inputs, &Range::max));
  });
}

size_t Plugin::getWorkspaceSize(const Range* inputs, int32_t input_count, const Range*,
                                int32_t output_count) const noexcept {
  return guarded<size_t>(layer_->name(), 0, [&] {
    require_counts(input_count, output_count);
    return layer_->grant_workspace(inputs_at(inputs, &Range::max));
  });
}

// It has no status. With 0 TensorRT goes on to setTactic(0), which fails for the same reason.
int32_t Plugin::getNbTactics() noexcept {
  return guarded<int32_t>(layer_->name(), 0, [&] { return layer_->offered_tactics().size(); });
}

int32_t Plugin::getValidTactics(int32_t* tactics, int32_t count) noexcept {
  return status_of(layer_->name(), [&] {
    const std::vector<const Tactic*>& offered = layer_->offered_tactics();
    require(count == static_cast<int32_t>(offered.size()), "TensorRT asked for ", count,
            " tactics of ", offered.size());
    for (int32_t i = 0; i < count; ++i) tactics[i] = offered[i]->number;
  });
}

const char* Plugin::getTimingCacheID() noexcept {
  return guarded<const char*>(layer_->name(), nullptr,
                              [&] { return layer_->timing_cache_id().c_str(); });
}

int32_t Plugin::setTactic(int32_t tactic) noexcept {
  return status_of(layer_->name(), [&] { tactic_ = layer_->tactic(tactic).number; });
}

// TensorRT may call this before every enqueue, so it does nothing for most tactics.
int32_t Plugin::onShapeChange(const Description* inputs, int32_t input_count, const Description*,
                              int32_t output_count) noexcept {
  return status_of(layer_->name(), [&] {
    require_counts(input_count, output_count);
    const Tactic& tactic = layer_->tactic(tactic_);
    if (!tactic.prepare) return;
    const std::vector<const void*> no_data(input_count);
    layer_->node().prepare(tactic, tensors_of(signature().inputs, inputs, no_data.data()));
  });
}

int32_t Plugin::enqueue(const Description* input_descriptions,
                        const Description* output_descriptions, const void* const* inputs,
                        void* const* outputs, void* workspace, cudaStream_t stream) noexcept {
  return status_of(layer_->name(), [&] {
    layer_->launch(tactic_, tensors_of(signature().inputs, input_descriptions, inputs),
                   tensors_of(signature().outputs, output_descriptions, outputs), workspace,
                   stream);
  });
}

const nvinfer1::PluginFieldCollection* Plugin::getFieldsToSerialize() noexcept {
  return guarded<const nvinfer1::PluginFieldCollection*>(
      layer_->name(), nullptr, [&] { return saved_.emplace(layer_->save()).collection(); });
}

void Plugin::require_counts(int32_t input_count, int32_t output_count) const {
  const auto inputs = static_cast<int32_t>(signature().inputs.size());
  require(input_count == inputs && output_count == getNbOutputs(), "with its attributes, ",
          getPluginName(), " has ", inputs, " inputs and ", getNbOutputs(), " outputs, not ",
          input_count, " and ", output_count);
}

std::vector<Tensor> Plugin::inputs_at(const Range* inputs, nvinfer1::Dims Range::* bound) const {
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < signature().inputs.size(); ++i) {
    tensors.push_back(
        describe(signature().inputs[i], inputs[i].desc.type, inputs[i].*bound, nullptr));
  }
  return tensors;
}

}  // namespace thor_trt::tensorrt
