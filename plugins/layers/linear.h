// The host steps that every op with a weight matrix takes to set up a GEMM.
#pragma once

#include <iterator>
#include <utility>

#include "core/workspace.h"
#include "device/gemm/gemm.h"
#include "device/gemm/low_rank.h"
#include "device/gemv/gemv.h"
#include "device/quantise/quantise.h"
#include "layers/linear_contract.h"

namespace thor_trt {

// What tells one tactic's GEMMs from another's.
struct GemmCore {
  int32_t tactic;
  const char* name;
  const char* (*refusal)(const Gpu&);
  void (*launch)(const Gemm&, const Gpu&, Stream);
  void (*quantise)(const QuantiseRows&, const Gpu&, Stream) = quantise_rows;
  bool widens_nvfp4 = false;

  Format operand_format(Format weight) const {
    return widens_nvfp4 && weight == Format::kNvfp4 ? Format::kE4m3 : weight;
  }
  const char* arithmetic(Format weight) const;
  bool unproven() const { return refusal == refuses_all_but_thor; }
};

template <int kVariant>
constexpr GemmCore sm110_core() {
  return {kSm110Variants[kVariant].tactic, kSm110Variants[kVariant].name, refuses_all_but_thor,
          gemm_sm110<kVariant>, quantise_rows_sm110};
}

inline constexpr GemmCore kGemmCores[] = {
    {kSm90Tactic, "sm90", refuses_all_but_hopper, gemm_sm90, quantise_rows, /*widens_nvfp4=*/true},
    sm110_core<0>(),
    sm110_core<1>(),
    sm110_core<2>(),
    {kPortableTactic, "portable", refuses_before_ampere, gemm_portable},
};

// `Op` has `arithmetic`, `reserve` and `launch`, which take the core first.
template <class Op, const GemmCore& kCore>
Tactic gemm_tactic() {
  return {kCore.tactic,
          kCore.name,
          kCore.refusal,
          [](const Attributes& attributes) { return Op::arithmetic(kCore, attributes); },
          [](const Call& call, Workspace& workspace) { Op::reserve(kCore, call, workspace); },
          [](const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
            Op::launch(kCore, call, gpu, workspace, stream);
          },
          kCore.unproven()};
}

template <size_t kIndex>
inline constexpr GemmCore kGemmCore = kGemmCores[kIndex];

template <class Op, size_t... kIndex>
std::vector<Tactic> gemm_tactics(std::index_sequence<kIndex...>) {
  return {gemm_tactic<Op, kGemmCore<kIndex>>()...};
}

// A tactic for each core.
template <class Op>
std::vector<Tactic> gemm_tactics() {
  return gemm_tactics<Op>(std::make_index_sequence<std::size(kGemmCores)>{});
}

Matrix take_matrix(Workspace& workspace, Format format, int64_t rows, int64_t columns);
Matrix bf16_matrix(const Tensor& tensor);
ModulationRow modulation_row(const Call& call, const char* row_attribute);
LayerNorm modulated_norm(const Call& call);
LayerNorm affine_norm(const Call& call);
LayerNorm rms_norm(const Call& call);
Projection projection(const Call& call, const WeightPorts& ports, Format format);

// The fewest shards of which each fits well inside the GPU's L2. thor_trt.costs has the same rule.
int32_t shards_for(int64_t outputs, int64_t bytes_per_output, const Gpu& gpu);

// One layer's GEMM. The caller fills in `gemm.a` and the rest of the epilogue.
struct Layer {
  Layer(const GemmCore& core, const Call& call, const WeightPorts& ports, Format format,
        Workspace& workspace);
  // Widens the weight if the core needs that, prepares a LoRA's term from `gemm.a`, and gives the
  // GEMM that is left to launch.
  Gemm begin(const Gpu& gpu, Stream stream) const;
  void launch(const Gpu& gpu, Stream stream) const { core.launch(begin(gpu, stream), gpu, stream); }

  const GemmCore& core;
  Matrix stored_weight;
  Lora lora;
  Gemm gemm;  // With 0 shards, `begin` fits them to the GPU.
};

}  // namespace thor_trt
