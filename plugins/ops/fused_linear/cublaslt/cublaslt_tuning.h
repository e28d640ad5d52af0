// Chooses among cuBLASLt's algorithms by timing them, once for each shape in a process.
#pragma once

#include <optional>

#include "ops/fused_linear/cublaslt/cublaslt_matmul.h"

namespace thor_trt::cublaslt {

// Reads only the operands' sizes and which of their pointers are null. Row counts up to the same
// power of two are one shape. It allocates and waits. Returns whether any algorithm ran.
bool tune(const Operands& operands);

// Nothing if this shape was never tuned, or was refused.
std::optional<Algorithm> tuned_algorithm(const Operands& operands);

}  // namespace thor_trt::cublaslt
