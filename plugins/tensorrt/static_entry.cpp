// Registers the creators on load, for tools that only call dlopen: `trtexec --staticPlugins` and
// Polygraphy. It is a library of its own because loadLibrary refuses creators already registered.
#include <dlfcn.h>

#include "core/error.h"
#include "core/op.h"
#include "tensorrt/creator.h"
#include "tensorrt/log.h"

namespace thor_trt::tensorrt {
namespace {

// By name, because Python loads TensorRT with its symbols hidden from other libraries.
void* open_tensorrt() {
  const std::string full = concat("libnvinfer.so.", NV_TENSORRT_MAJOR);
  const std::string lean = concat("libnvinfer_lean.so.", NV_TENSORRT_MAJOR);
  void* library = dlopen(full.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) library = dlopen(lean.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) library = dlopen(full.c_str(), RTLD_LAZY);
  require(library != nullptr, "no plugin was registered, because ", full,
          " was not found; load or import TensorRT ", NV_TENSORRT_MAJOR, " first");
  return library;
}

void register_creators() {
  const auto get_registry =
      reinterpret_cast<decltype(&getPluginRegistry)>(dlsym(open_tensorrt(), "getPluginRegistry"));
  nvinfer1::IPluginRegistry* registry = get_registry ? get_registry() : nullptr;
  require(registry != nullptr, "TensorRT has no plugin registry");
  for (nvinfer1::IPluginCreatorInterface* creator : all_creators()) {
    require(registry->registerCreator(*creator, kPluginNamespace),
            "the plugins are already registered; load only one of thor-trt's plugin libraries");
  }
}

[[maybe_unused]] const int32_t registered = status_of("plugin library", register_creators);

}  // namespace
}  // namespace thor_trt::tensorrt
