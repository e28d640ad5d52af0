#include "tensorrt/creator.h"

#include "core/error.h"
#include "tensorrt/log.h"
#include "tensorrt/plugin.h"

namespace thor_trt::tensorrt {
namespace {

class Creator final : public nvinfer1::IPluginCreatorV3One {
 public:
  explicit Creator(const Op& op)
      : op_(op),
        fields_(declare_attributes(op)),
        collection_{static_cast<int32_t>(fields_.size()), fields_.data()} {}

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }
  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

  nvinfer1::IPluginV3* createPlugin(const char* name, const nvinfer1::PluginFieldCollection* given,
                                    nvinfer1::TensorRTPhase phase) noexcept override {
    const char* layer_name = name && *name ? name : op_.name;
    const nvinfer1::PluginFieldCollection fields =
        given ? *given : nvinfer1::PluginFieldCollection{};
    return guarded<nvinfer1::IPluginV3*>(layer_name, nullptr, [&] {
      return new Plugin(phase == nvinfer1::TensorRTPhase::kBUILD
                            ? std::make_shared<Layer>(layer_name, op_, read_attributes(op_, fields))
                            : std::make_shared<Layer>(layer_name, op_, read_saved_state(fields)));
    });
  }

 private:
  const Op& op_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace

const std::vector<nvinfer1::IPluginCreatorInterface*>& all_creators() {
  // Never destroyed: TensorRT's global registry may outlive this library's statics.
  static const auto* creators = [] {
    auto* list = new std::vector<nvinfer1::IPluginCreatorInterface*>;
    for (const Op* op : all_ops()) list->push_back(new Creator(*op));
    return list;
  }();
  return *creators;
}

}  // namespace thor_trt::tensorrt
