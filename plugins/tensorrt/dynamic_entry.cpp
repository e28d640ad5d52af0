// What IPluginRegistry::loadLibrary and `trtexec --dynamicPlugins` look for.
#include <dlfcn.h>

#include "core/error.h"
#include "tensorrt/creator.h"
#include "tensorrt/log.h"

namespace thor_trt::tensorrt {
namespace {

// The major version of the TensorRT library that implements `finder`, or 0 if none does.
int32_t major_version_behind(const nvinfer1::ILoggerFinder* finder) {
  const void* virtual_table = *reinterpret_cast<const void* const*>(finder);
  Dl_info owner{};
  if (!dladdr(virtual_table, &owner)) return 0;
  void* library = dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return 0;
  const auto get = reinterpret_cast<int32_t (*)()>(dlsym(library, "getInferLibMajorVersion"));
  const int32_t major = get ? get() : 0;
  dlclose(library);
  return major;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void setLoggerFinder(
    nvinfer1::ILoggerFinder* finder) noexcept {
  status_of("plugin library", [&] {
    // Another major version lays its logger out differently, so one call to it would crash.
    const int32_t major = finder ? major_version_behind(finder) : 0;
    require(major == 0 || major == NV_TENSORRT_MAJOR, "built for TensorRT ", NV_TENSORRT_MAJOR,
            " but loaded by TensorRT ", major, "; install thor-trt again with that one's headers");
    set_logger_finder(finder);
  });
}

extern "C" [[gnu::visibility("default")]] nvinfer1::IPluginCreatorInterface* const* getCreators(
    int32_t& count) noexcept {
  count = 0;
  return guarded<nvinfer1::IPluginCreatorInterface* const*>("plugin library", nullptr, [&] {
    count = static_cast<int32_t>(all_creators().size());
    return all_creators().data();
  });
}

}  // namespace thor_trt::tensorrt
