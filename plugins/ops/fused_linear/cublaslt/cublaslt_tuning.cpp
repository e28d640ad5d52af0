#include "ops/fused_linear/cublaslt/cublaslt_tuning.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <tuple>

#include "core/stopwatch.h"
#include "layers/linear.h"
#include "ops/fused_linear/cublaslt/cublaslt_steps.h"

namespace thor_trt::cublaslt {
namespace {

constexpr int kRounds = 4;
constexpr int64_t kMostRows = 8192;  // Enough for many waves of tiles, in little memory.

auto shape_of(const Operands& in) {
  return std::tuple{api().handle, in.x.format,    std::ceil(std::log2(in.x.rows)),
                    in.x.columns, in.weight.rows, in.out_pitch,
                    !in.residual, !in.bias,       !in.alpha,
                    in.gelu};
}

std::mutex mutex;
std::map<decltype(shape_of({})), std::optional<Algorithm>> winners;

Operands take_operands(Operands in, Workspace& memory) {
  in.x = take_matrix(memory, in.x.format, std::min(in.x.rows, kMostRows), in.x.columns);
  in.weight = take_matrix(memory, in.weight.format, in.weight.rows, in.weight.columns);
  in.out = memory.take(2 * in.x.rows * in.out_pitch);
  if (in.residual) in.residual = memory.take(2 * in.x.rows * in.out_pitch);
  // The heuristic reads the bias's alignment from its address, so give it the worst.
  if (in.bias) in.bias = memory.take(2 * in.weight.rows + kTensorAlignment) + kTensorAlignment;
  if (in.alpha) in.alpha = in.beta = memory.take<float>(1);
  return in;
}

// The algorithms take turns, since the GPU's clock drifts. The first round also loads their code.
std::optional<Algorithm> race(const Matmul& matmul, void* workspace, Stream stream) {
  const std::vector<Algorithm> algorithms = matmul.algorithms();
  std::optional<Algorithm> fastest;
  float least = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    for (const Algorithm& algorithm : algorithms) {
      bool ran = false;
      const float time =
          time_on_gpu([&] { ran = matmul.run(algorithm, workspace, stream); }, stream);
      if (ran && time < least) least = time, fastest = algorithm;
    }
  }
  return fastest;
}

}  // namespace

bool tune(const Operands& operands) {
  const auto shape = shape_of(operands);
  const std::lock_guard lock(mutex);  // Also keeps two races from disturbing each other.
  if (!winners.count(shape)) {
    Workspace counter;
    counter.take(kWorkspaceBytes);
    take_operands(operands, counter);
    beside_any_capture([&] {
      with_own_memory(counter.bytes_needed(), [&](uint8_t* bytes, Stream stream) {
        Workspace memory(bytes);
        void* workspace = memory.take(kWorkspaceBytes);
        winners.emplace(shape, race(Matmul(take_operands(operands, memory)), workspace, stream));
      });
    });
  }
  return winners.at(shape).has_value();
}

std::optional<Algorithm> tuned_algorithm(const Operands& operands) {
  const auto shape = shape_of(operands);
  const std::lock_guard lock(mutex);
  const auto found = winners.find(shape);
  return found == winners.end() ? std::nullopt : found->second;
}

}  // namespace thor_trt::cublaslt
