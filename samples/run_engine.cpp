// Runs a self-contained engine once, on zeros, at the largest shapes of its first profile.
//
//   python -m engines build out/wan22 --size 832x480 --embed-weights
//   c++ -std=c++17 samples/run_engine.cpp -I/usr/local/cuda/include -L/usr/local/cuda/lib64
//       -lnvinfer -lcudart -o run_engine
//   ./run_engine LIBRARY_DIR/libthor_trt_plugins.so out/wan22/transformer.engine
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <vector>

using namespace nvinfer1;

namespace {

void require(bool done, const char* action) {
  if (done) return;
  std::fprintf(stderr, "cannot %s\n", action);
  std::exit(1);
}

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
};

std::unique_ptr<ICudaEngine> read_engine(IRuntime& runtime, const char* path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  require(file.good(), "open the engine");
  std::vector<char> plan(file.tellg());
  require(file.seekg(0).read(plan.data(), plan.size()).good(), "read the engine");
  return std::unique_ptr<ICudaEngine>(runtime.deserializeCudaEngine(plan.data(), plan.size()));
}

size_t bytes_of(const Dims& shape, DataType type) {
  size_t bytes = type == DataType::kINT8 ? 1 : type == DataType::kBF16 ? 2 : 4;  // Or FP32, INT32.
  for (int32_t axis = 0; axis < shape.nbDims; ++axis) bytes *= shape.d[axis];
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 3, "start: give the plugin library and the engine");
  require(getPluginRegistry()->loadLibrary(argv[1]) != nullptr, "load the plugins");
  std::puts("Loaded the plugins");

  Logger logger;
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  require(runtime != nullptr, "start TensorRT");
  const auto engine = read_engine(*runtime, argv[2]);
  require(engine != nullptr, "load the engine");
  const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  require(context != nullptr, "make an execution context");
  cudaStream_t stream;
  require(cudaStreamCreate(&stream) == cudaSuccess, "make a stream");

  // An output's shape is known once every input has one.
  for (int32_t index = 0; index < engine->getNbIOTensors(); ++index) {
    const char* name = engine->getIOTensorName(index);
    if (engine->getTensorIOMode(name) != TensorIOMode::kINPUT) continue;
    const Dims largest = engine->getProfileShape(name, 0, OptProfileSelector::kMAX);
    require(context->setInputShape(name, largest), "set a shape");
  }
  std::vector<std::unique_ptr<void, decltype(&cudaFree)>> buffers;
  for (int32_t index = 0; index < engine->getNbIOTensors(); ++index) {
    const char* name = engine->getIOTensorName(index);
    const size_t bytes = bytes_of(context->getTensorShape(name), engine->getTensorDataType(name));
    void* buffer;
    require(cudaMalloc(&buffer, bytes) == cudaSuccess, "allocate a tensor");
    buffers.emplace_back(buffer, cudaFree);
    require(cudaMemsetAsync(buffer, 0, bytes, stream) == cudaSuccess, "clear a tensor");
    require(context->setTensorAddress(name, buffer), "bind a tensor");
    std::printf("%s: %zu bytes\n", name, bytes);
  }

  const auto start = std::chrono::steady_clock::now();
  require(context->enqueueV3(stream), "enqueue the engine");
  require(cudaStreamSynchronize(stream) == cudaSuccess, "run the engine");
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  std::printf("The first run took %.1f ms\n", took.count());
  cudaStreamDestroy(stream);
}
