// CUTLASS's Blackwell attention, which keeps its probabilities in tensor memory.
// Sizes: queries, keys, heads. Buffers: O in FP16, then Q, K and V, each [tokens, heads, 128].
// programs.py defines BITS.
#include <cutlass/cutlass.h>
#include <cutlass/kernel_hardware_info.h>

#include <cute/tensor.hpp>
#include <iostream>

// From CUTLASS's example 77, in the order that they need.
// clang-format off
#include <device/fmha.hpp>
#include <collective/fmha_fusion.hpp>
#include <collective/sm100_fmha_fwd_mainloop_tma_warpspecialized.hpp>
#include <collective/sm100_fmha_fwd_epilogue_tma_warpspecialized.hpp>
#include <kernel/fmha_options.hpp>
#include <kernel/fmha_tile_scheduler.hpp>
// Unless it sees this, the kernel compiles to an error message.
#define CUTLASS_ARCH_MMA_SM100F_ENABLED
#include <kernel/sm100_fmha_fwd_kernel_tma_warpspecialized.hpp>
// clang-format on

#include "launch.h"

namespace calibration {

using namespace cute;
namespace fmha = cutlass::fmha;

constexpr int kHeadWidth = 128;
using Element = std::conditional_t<BITS == 8, float_e4m3_t, bfloat16_t>;
using Heads = tuple<tuple<int, int>, int>;  // ((per key head, key heads), batch)
using QueryStride = tuple<int, _1, Heads>;
using KeyStride = tuple<int, _1, tuple<tuple<_0, int>, int>>;

using Mainloop = fmha::collective::Sm100FmhaFwdMainloopTmaWarpspecialized<
    Element, float, float, Shape<_256, _128, Int<kHeadWidth>>, QueryStride, KeyStride, KeyStride,
    fmha::collective::ResidualMask>;
using Epilogue =
    fmha::collective::Sm100FmhaFwdEpilogueTmaWarpspecialized<half_t, float, Mainloop::TileShapePV,
                                                             QueryStride, tuple<_1, Heads>>;
using Attention = fmha::device::FMHA<fmha::kernel::Sm100FmhaFwdKernelTmaWarpspecialized<
    tuple<int, int, int, Heads>, Mainloop, Epilogue, fmha::kernel::PersistentTileScheduler>>;

}  // namespace calibration

bool launch(const int* sizes, void* const* buffers) {
  using namespace calibration;
  const int queries = sizes[0], keys = sizes[1], heads = sizes[2], width = heads * kHeadWidth;
  const QueryStride by_query{width, {}, {{kHeadWidth, kHeadWidth}, width * queries}};
  const KeyStride by_key{width, {}, {{{}, kHeadWidth}, width * keys}};
  const auto input = [&](int i) { return static_cast<const Element*>(buffers[i]); };
  Attention::Arguments arguments{{queries, keys, kHeadWidth, {{1, heads}, 1}},
                                 {{input(1), by_query, input(2), by_key, input(3), by_key}},
                                 {static_cast<half_t*>(buffers[0]), by_query, nullptr, {}},
                                 {}};
  arguments.hw_info.sm_count = 2;  // So that a block takes several tiles.
  Attention attention;
  return attention.can_implement(arguments) == cutlass::Status::kSuccess &&
         attention.run(arguments) == cutlass::Status::kSuccess;
}
