// A plugin library that stands in front of the one named by SPY_TARGET and prints what each of its
// plugins was created with. It then declines the node, since TensorRT-RTX has no plugin layers.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <vector>

using namespace nvinfer1;

namespace {

struct Spy : IPluginCreatorV3One {
  explicit Spy(IPluginCreatorInterface* creator)
      : real(static_cast<IPluginCreatorV3One*>(creator)) {}

  const char* getPluginName() const noexcept override { return real->getPluginName(); }
  const char* getPluginVersion() const noexcept override { return real->getPluginVersion(); }
  const char* getPluginNamespace() const noexcept override { return real->getPluginNamespace(); }
  const PluginFieldCollection* getFieldNames() noexcept override { return real->getFieldNames(); }

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    if (const std::unique_ptr<IPluginV3> plugin{real->createPlugin(name, fields, phase)}) {
      auto* build = static_cast<IPluginV3OneBuild*>(
          plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
      std::cout << "created " << name << ' ' << build->getMetadataString() << std::endl;
    }
    return nullptr;
  }

  IPluginCreatorV3One* real;
};

}  // namespace

extern "C" void setLoggerFinder(ILoggerFinder*) {}

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) {
  void* target = dlopen(std::getenv("SPY_TARGET"), RTLD_NOW);
  auto* creators = reinterpret_cast<decltype(&getCreators)>(dlsym(target, "getCreators"))(count);
  static auto* spies = new std::vector<IPluginCreatorInterface*>;
  for (int32_t i = spies->size(); i < count; ++i) spies->push_back(new Spy(creators[i]));
  return spies->data();
}
