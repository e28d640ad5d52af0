#include "ops/fused_linear/cublaslt/cublaslt.h"

#include <map>
#include <mutex>
#include <tuple>

#include "core/device_memory.h"
#include "core/error.h"
#include "layers/linear.h"
#include "ops/fused_linear/cublaslt/cublaslt_tuning.h"

namespace thor_trt::cublaslt {
namespace {

int count_scales(const Gemm& gemm) {
  return gemm.b.format == Format::kBf16 ? 1 : gemm.b.rows / gemm.epilogue.columns_per_scale;
}

// Q, K and V have a global scale each. A part must start on a whole tile of block scales.
int count_calls(const Gemm& gemm) {
  const int parts = count_scales(gemm);
  return parts <= kMostCalls && gemm.b.rows / parts % kScaleTileRows == 0 ? parts : 1;
}

// With `factors` the call is fused, and without them it gives plain sums.
Operands operands_of(const Gemm& gemm, int call, const Factors* factors) {
  const Epilogue& epilogue = gemm.epilogue;
  const int64_t outputs = gemm.b.rows / count_calls(gemm), first = call * outputs;
  Operands in{gemm.a, gemm.b, epilogue.out.data + 2 * first};
  in.out_pitch = gemm.b.rows;
  in.weight.rows = outputs;
  in.weight.data += first * gemm.b.row_bytes();
  if (gemm.b.format == Format::kNvfp4)
    in.weight.block_scales += first * gemm.b.columns / kNvfp4Block;
  if (!factors) return in;
  if (epilogue.residual) in.residual = epilogue.residual + 2 * first;
  if (epilogue.bias) in.bias = epilogue.bias + 2 * first;
  in.gelu = epilogue.gelu;
  if (gemm.b.format != Format::kBf16) {
    in.alpha = &factors->alphas[call].value;
    in.beta = &factors->beta.value;
  }
  return in;
}

bool run(const Operands& operands, void* workspace, Stream stream) {
  const Matmul matmul(operands);
  const std::optional<Algorithm> tuned = tuned_algorithm(operands);
  if (tuned && matmul.accepts(*tuned) && matmul.run(*tuned, workspace, stream)) return true;
  for (const Algorithm& algorithm : matmul.algorithms()) {
    if (matmul.run(algorithm, workspace, stream)) return true;
  }
  return false;
}

// A pass over the output, which holds plain sums unless it is `scaled`. Without a LoRA it is idle.
void add_low_rank(Gemm gemm, bool scaled, const Gpu& gpu, Stream stream) {
  if (!gemm.low_rank.first_steps) return;
  const Matrix out = gemm.epilogue.out;
  if (!scaled) gemm.epilogue = {};
  gemm.epilogue.bias = nullptr;
  gemm.epilogue.residual = out.data;
  gemm.epilogue.out = out;
  gemm_low_rank(gemm, gpu, stream);
}

// Empty if there is none. The heuristic follows no pointer.
std::string find_refusal(Format format) {
  constexpr int64_t kSize = 1024;
  Workspace addresses;
  addresses.take(1);
  Operands typical;
  typical.x = typical.weight = take_matrix(addresses, format, kSize, kSize);
  typical.out_pitch = kSize;
  try {
    bool found = false;
    beside_any_capture([&] { found = !Matmul(typical).algorithms().empty(); });
    require(found, library_name(), " has no ", format == Format::kNvfp4 ? "NVFP4" : "FP8",
            " GEMM for this GPU");
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

const char* refusal(Format format) {
  static std::mutex mutex;
  static std::map<std::tuple<std::string, int, Format>, std::string> reasons;
  const std::tuple key{library_name(), current_device(), format};
  const std::lock_guard lock(mutex);
  if (!reasons.count(key)) reasons.emplace(key, find_refusal(format));
  const std::string& reason = reasons.at(key);
  return reason.empty() ? nullptr : reason.c_str();
}

Product::Product(bool rows_share_a_scale, Workspace& workspace)
    : rows_share_a_scale_(rows_share_a_scale),
      factors_(workspace.take<Factors>(1)),
      workspace_(workspace.take(kWorkspaceBytes)) {}

bool Product::may_fuse(const Gemm& gemm) const {
  const bool term_precedes_gelu = gemm.low_rank.first_steps && gemm.epilogue.gelu;
  return rows_share_a_scale_ && !gemm.epilogue.gate.table && !term_precedes_gelu &&
         count_calls(gemm) == count_scales(gemm);
}

void Product::tune(const Gemm& gemm) const {
  if (may_fuse(gemm) && cublaslt::tune(operands_of(gemm, 0, factors_))) return;
  cublaslt::tune(operands_of(gemm, 0, nullptr));
}

bool Product::multiply(const Gemm& gemm, bool fused, Stream stream) const {
  const int calls = count_calls(gemm);
  if (fused && gemm.b.format != Format::kBf16) find_factors(gemm.epilogue, calls, factors_, stream);
  for (int call = 0; call < calls; ++call) {
    if (!run(operands_of(gemm, call, fused ? factors_ : nullptr), workspace_, stream)) return false;
  }
  return true;
}

void Product::launch(const Gemm& gemm, const Gpu& gpu, Stream stream) const {
  if (may_fuse(gemm) && multiply(gemm, /*fused=*/true, stream)) {
    return add_low_rank(gemm, /*scaled=*/true, gpu, stream);
  }
  if (multiply(gemm, /*fused=*/false, stream)) {
    add_low_rank(gemm, /*scaled=*/false, gpu, stream);
    return finish_sums(gemm.epilogue, stream);
  }
  // An engine keeps its tactic for a profile's every shape, even one that cuBLASLt has no kernel
  // for.
  gemm_portable(gemm, gpu, stream);
}

}  // namespace thor_trt::cublaslt
