#include "ops/fused_linear/cublaslt/cublaslt_api.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "core/device_memory.h"
#include "core/error.h"
#include "ops/fused_linear/cublaslt/cublaslt_steps.h"

namespace thor_trt::cublaslt {
namespace {

Api load(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error(concat("it needs cuBLASLt, which did not load (", dlerror(), ")"));
  const auto find = [&](auto*& function, const char* symbol) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, symbol));
    require(function, name, " has no ", symbol);
  };
  Api loaded{};
  find(loaded.Create, "cublasLtCreate");
  find(loaded.GetVersion, "cublasLtGetVersion");
  find(loaded.MatmulDescCreate, "cublasLtMatmulDescCreate");
  find(loaded.MatmulDescSetAttribute, "cublasLtMatmulDescSetAttribute");
  find(loaded.MatmulDescDestroy, "cublasLtMatmulDescDestroy");
  find(loaded.MatrixLayoutCreate, "cublasLtMatrixLayoutCreate");
  find(loaded.MatrixLayoutDestroy, "cublasLtMatrixLayoutDestroy");
  find(loaded.MatmulPreferenceCreate, "cublasLtMatmulPreferenceCreate");
  find(loaded.MatmulPreferenceSetAttribute, "cublasLtMatmulPreferenceSetAttribute");
  find(loaded.MatmulPreferenceDestroy, "cublasLtMatmulPreferenceDestroy");
  find(loaded.MatmulAlgoGetHeuristic, "cublasLtMatmulAlgoGetHeuristic");
  find(loaded.MatmulAlgoCheck, "cublasLtMatmulAlgoCheck");
  find(loaded.Matmul, "cublasLtMatmul");
  check_status(loaded.Create(&loaded.handle), "cublasLtCreate");
  return loaded;
}

}  // namespace

const Api& api() {
  static std::mutex mutex;
  static std::map<std::pair<std::string, int>, Api> loaded;
  const std::pair key{library_name(), current_device()};
  const std::lock_guard lock(mutex);
  if (!loaded.count(key)) beside_any_capture([&] { loaded.emplace(key, load(key.first)); });
  return loaded.at(key);
}

void check_status(int status, const char* function) {
  require(status == CUBLAS_STATUS_SUCCESS, function, " failed with status ", status);
}

}  // namespace thor_trt::cublaslt
