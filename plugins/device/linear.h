// The host steps that every op with a weight matrix takes to set up a GEMM.
#pragma once

#include "core/workspace.h"
#include "device/gemm.h"
#include "device/gemv.h"
#include "device/linear_contract.h"
#include "device/quantise.h"

namespace thor_trt {

// What tells one tactic's GEMMs from another's.
struct GemmCore {
  void (*launch)(const Gemm&, const Gpu&, Stream);
  bool widens_nvfp4;

  Format operand_format(Format weight) const {
    return widens_nvfp4 && weight == Format::kNvfp4 ? Format::kE4m3 : weight;
  }
  const char* arithmetic(Format weight) const;
};

inline constexpr GemmCore kPortableGemm{gemm_portable, false};
inline constexpr GemmCore kSm90Gemm{gemm_sm90, true};

Matrix take_matrix(Workspace& workspace, Format format, int64_t rows, int64_t columns);
Matrix bf16_matrix(const Tensor& tensor);
ModulationRow modulation_row(const Call& call, const char* row_attribute);
LayerNorm modulated_norm(const Call& call);
LayerNorm rms_norm(const Call& call);
Projection projection(const Call& call, const WeightPorts& ports, Format format);

// How many shards make each fit well inside the GPU's L2.
int32_t shards_for(int64_t weight_bytes, const Gpu& gpu);

// One layer's GEMM. The caller fills in `gemm.a` and the rest of the epilogue.
struct Layer {
  Layer(const GemmCore& core, const Call& call, const WeightPorts& ports, Format format,
        Workspace& workspace);
  void launch(const Gpu& gpu, Stream stream) const;

  const GemmCore& core;
  Matrix stored_weight;
  Gemm gemm;  // With 0 shards, `launch` fits them to the GPU.
};

}  // namespace thor_trt
