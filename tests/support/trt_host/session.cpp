#include <dlfcn.h>

#include <cstring>
#include <iostream>

#include "host.h"

namespace host {
namespace {

struct Logger : ILogger, ILoggerFinder {
  ILogger* findLogger() override { return this; }
  void log(Severity, const char* message) noexcept override {
    std::cerr << "logger: " << message << '\n';
  }
} logger;

template <class Function>
Function* symbol(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// TensorRT casts as blindly, and only the kind tells that the plugin returned the wrong base.
template <class Interface>
Interface& capability(IPluginV3& plugin, PluginCapabilityType type, const std::string& kind) {
  IPluginCapability* base = plugin.getCapabilityInterface(type);
  expect(base && base->getInterfaceInfo().kind == kind, "getCapabilityInterface for " + kind);
  return *static_cast<Interface*>(base);
}

}  // namespace

Session::Session(const std::string& library, const std::string& op)
    : library_(dlopen(library.c_str(), RTLD_NOW)) {
  if (!library_) throw std::runtime_error(dlerror());
  auto* set_finder = symbol<void(ILoggerFinder*)>(library_, "setLoggerFinder");
  auto* get_creators = symbol<IPluginCreatorInterface* const*(int32_t&)>(library_, "getCreators");
  expect(set_finder && get_creators, "finding the entry points");
  set_finder(&logger);
  int32_t count = 0;
  IPluginCreatorInterface* const* creators = get_creators(count);
  for (int32_t i = 0; i < count; ++i) {
    expect(!std::strcmp(creators[i]->getInterfaceInfo().kind, "PLUGIN CREATOR_V3ONE"),
           "the creator's kind");
    auto* creator = static_cast<IPluginCreatorV3One*>(creators[i]);
    if (creator->getPluginName() == op) creator_ = creator;
  }
  expect(creator_ != nullptr, "finding the creator");

  std::cout << "creator " << creator_->getPluginVersion() << ' ' << creator_->getPluginNamespace();
  const PluginFieldCollection* names = creator_->getFieldNames();
  for (int32_t i = 0; i < names->nbFields; ++i) std::cout << ' ' << names->fields[i].name;
  std::cout << '\n';
}

PluginPointer Session::create(const std::vector<Field>& fields, TensorRTPhase phase) const {
  const std::vector<Field> copies = fields;  // Of exact size, so that ASan sees a wide read.
  std::vector<PluginField> views;
  for (const Field& field : copies) {
    views.emplace_back(field.name.c_str(), field.bytes.data(), field.type, field.length);
  }
  const PluginFieldCollection collection{static_cast<int32_t>(views.size()), views.data()};
  const std::string name = "the layer under test";
  return adopt(creator_->createPlugin(name.c_str(), &collection, phase), "createPlugin");
}

PluginPointer Session::adopt(IPluginV3* plugin, const std::string& call) const {
  expect(plugin != nullptr, call);
  PluginPointer owned(plugin);
  const auto& core =
      capability<IPluginV3OneCore>(*plugin, PluginCapabilityType::kCORE, "PLUGIN_V3ONE_CORE");
  expect(!std::strcmp(core.getPluginName(), creator_->getPluginName()) &&
             !std::strcmp(core.getPluginVersion(), creator_->getPluginVersion()) &&
             !std::strcmp(core.getPluginNamespace(), creator_->getPluginNamespace()),
         "the identity after " + call);
  return owned;
}

int64_t Session::launch_count() const {
  auto* count = symbol<int64_t()>(library_, "thor_trt_fake_launch_count");
  return count ? count() : -1;
}

IPluginV3OneBuild& build_of(IPluginV3& plugin) {
  return capability<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD, "PLUGIN_V3ONE_BUILD");
}

IPluginV3OneRuntime& runtime_of(IPluginV3& plugin) {
  return capability<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME,
                                         "PLUGIN_V3ONE_RUNTIME");
}

}  // namespace host
