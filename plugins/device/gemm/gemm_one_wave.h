// Hopper's GEMM for products that are too small to fill the GPU with `gemm_sm90`'s tiles.
#pragma once

#include "device/gemm/gemm.h"

namespace thor_trt {

// The bits of `gemm_sm90`, which it calls unless smaller tiles can all run at once. They take
// neither shards nor a low-rank term.
void gemm_fitted_sm90(const Gemm& gemm, const Gpu& gpu, Stream stream);

}  // namespace thor_trt
