#include <memory>

#include "device/gemm/gemm_epilogue.cuh"
#include "ops/fused_linear/cublaslt/cublaslt_steps.h"

namespace thor_trt::cublaslt {
namespace {

constexpr int kThreads = 128, kRows = 8, kColumns = ColumnWriter::kColumns;

__global__ void find_factors_kernel(const Epilogue epilogue, Factors* factors) {
  const int call = threadIdx.x;
  factors->alphas[call].value =
      epilogue.row_scales[0] * epilogue.factor * epilogue.global_scales[call];
  if (call == 0) factors->beta.value = epilogue.residual ? 1 : 0;
}

// A thread takes eight columns of eight rows, and loads them all before it stores any.
__global__ __launch_bounds__(kThreads) void finish_sums_kernel(
    const __grid_constant__ Epilogue epilogue) {
  const Matrix& out = epilogue.out;
  const int first = blockIdx.x * kRows, column = (blockIdx.y * kThreads + threadIdx.x) * kColumns;
  if (column >= out.columns) return;
  ColumnWriter writer(epilogue, column, first + kRows);
  Words<kColumns / 2> sums[kRows] = {};
  ColumnWriter::RowInputs inputs[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = first + i;
    if (row < out.rows)
      sums[i] = load<Words<kColumns / 2>>(out.data + 2 * (row * out.columns + column));
    inputs[i] = writer.fetch(first + i);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    writer.write<Format::kBf16>(first + i, unpack_bf16(sums[i]), inputs[i]);
}

}  // namespace

void find_factors(const Epilogue& epilogue, int calls, Factors* factors, Stream stream) {
  launch_kernel(find_factors_kernel, 1, calls, 0, stream, epilogue, factors);
}

void finish_sums(const Epilogue& epilogue, Stream stream) {
  const dim3 grid(ceil_div(epilogue.out.rows, kRows),
                  ceil_div(epilogue.out.columns, kThreads * kColumns));
  launch_kernel(finish_sums_kernel, grid, kThreads, 0, stream, epilogue);
}

std::string library_name() { return concat("libcublasLt.so.", CUDART_VERSION / 1000); }

void beside_any_capture(const std::function<void()>& work) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check_cuda(cudaThreadExchangeStreamCaptureMode(&mode), "could not set the capture mode");
  const std::shared_ptr<cudaStreamCaptureMode> restore(&mode, cudaThreadExchangeStreamCaptureMode);
  work();
}

// Nothing here waits for the whole device, as cudaFree would, since that breaks a capture.
void with_own_memory(int64_t bytes, const std::function<void(uint8_t*, Stream)>& work) {
  constexpr const char* kFailure = "could not make room to time cuBLASLt's algorithms";
  constexpr int kFinite = 0x39;
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), kFailure);
  const std::shared_ptr<CUstream_st> stream_owner(stream, cudaStreamDestroy);
  void* memory = nullptr;
  check_cuda(cudaMallocAsync(&memory, bytes, stream), kFailure);
  const std::shared_ptr<void> memory_owner(memory, [stream](void* address) {
    cudaFreeAsync(address, stream);
    cudaStreamSynchronize(stream);
  });
  check_cuda(cudaMemsetAsync(memory, kFinite, bytes, stream), kFailure);
  work(static_cast<uint8_t*>(memory), stream);
}

}  // namespace thor_trt::cublaslt
