// Host memory behind the calls of tests/plugins/isolation/cuda_driver.py. Every capture holds one
// kernel.
#include <cstdlib>
#include <cstring>

#include "cuda.h"

namespace {
constexpr CUresult kOk = CUDA_SUCCESS;
char handle;
template <class T>
CUresult give_handle(T* result) {
  *result = reinterpret_cast<T>(&handle);
  return kOk;
}
CUresult expect_handle(const void* given) {
  return given == &handle ? kOk : CUDA_ERROR_INVALID_HANDLE;
}
}  // namespace

CUresult cuInit(unsigned) { return kOk; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? 9
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0
                                                                       : -1;
  return kOk;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give_handle(context); }
CUresult cuCtxSetCurrent(CUcontext context) { return expect_handle(context); }
CUresult cuCtxSynchronize() { return kOk; }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return give_handle(stream); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  const bool failed = !bytes || posix_memalign(reinterpret_cast<void**>(address), 256, bytes);
  return failed ? CUDA_ERROR_INVALID_VALUE : kOk;
}
CUresult cuMemFree(CUdeviceptr address) {
  std::free(reinterpret_cast<void*>(address));
  return kOk;
}
CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  std::memcpy(reinterpret_cast<void*>(target), source, bytes);
  return kOk;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return mode == CU_STREAM_CAPTURE_MODE_RELAXED ? expect_handle(stream) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuStreamEndCapture(CUstream, CUgraph* graph) { return give_handle(graph); }
CUresult cuGraphDestroy(CUgraph graph) { return expect_handle(graph); }
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  *count = 1;
  return nodes ? give_handle(nodes) : expect_handle(graph);
}
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  *type = CU_GRAPH_NODE_TYPE_KERNEL;
  return expect_handle(node);
}
CUresult cuGraphKernelNodeGetParams(CUgraphNode, CUDA_KERNEL_NODE_PARAMS* parameters) {
  *parameters = {};
  return give_handle(&parameters->kern);
}
CUresult cuKernelGetName(const char** name, CUkernel kernel) {
  *name = "launched_kernel";
  return expect_handle(kernel);
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return give_handle(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return give_handle(function);
}
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void** arguments, void**) {
  **static_cast<int**>(arguments[0]) = 0;
  return expect_handle(stream);
}
