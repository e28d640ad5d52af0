// Hopper's BF16 products at the widths of the VAE's layers.
#pragma once

#include <tuple>

#include "device/base/wgmma.cuh"

// This one needs that above.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace thor_trt::wgmma {

// Both operands are in shared memory. `kColumns` is a multiple of 32.
template <int kColumns>
using SharedBf16 = std::tuple_element_t<
    kColumns / 32 - 1,
    std::tuple<
        gmma::MMA_64x32x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x64x16_F32BF16BF16_SS<kK, kK>,
        gmma::MMA_64x96x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x128x16_F32BF16BF16_SS<kK, kK>,
        gmma::MMA_64x160x16_F32BF16BF16_SS<kK, kK>, gmma::MMA_64x192x16_F32BF16BF16_SS<kK, kK>>>;

}  // namespace thor_trt::wgmma
