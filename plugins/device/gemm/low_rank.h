// Turns a layer's LoRA factors into the operands of its GEMM's low-rank term.
#pragma once

#include "device/gemm/gemm.h"

namespace thor_trt {

// thor_trt.contracts.linear has the same three.
constexpr int kMaxLoraRank = 384;
constexpr int kLoraRankMultiple = 8;  // So that every row of a factor starts on 16 bytes.
constexpr int kMaxLoraParts = 4;

// The output columns are `parts` equal runs, such as Q, K and V, and each has factors of its own.
struct Lora {
  const int32_t* entries = nullptr;  // For each part: its rank, and where its factors start.
  int32_t parts = 0;
  const uint8_t* factors = nullptr;  // BF16: down [rank, K], then up [N / parts, rank].
  int64_t factor_count = 0;
};

// Fills `gemm.low_rank`, once `gemm.a` is written. With all ranks at 0 it reads only the entries.
// An entry that breaks the limits above, or reaches past the factors, counts as rank 0.
void prepare_low_rank(const Lora& lora, const Gemm& gemm, const Gpu& gpu, Stream stream);

}  // namespace thor_trt
