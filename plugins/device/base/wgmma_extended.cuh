// The widths of wgmma that CuTe keeps in a header of their own, which is slow to compile.
#pragma once

#include "device/base/wgmma.cuh"

// This one needs that.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace thor_trt::wgmma {

using SharedBf16x80 = gmma::MMA_64x80x16_F32BF16BF16_SS<kK, kK>;

}  // namespace thor_trt::wgmma
