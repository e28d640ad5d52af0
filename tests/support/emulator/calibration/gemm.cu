// One of CUTLASS's Sm100 GEMMs, as its builders make it: D[m, n] = sum over k of A[m, k] B[n, k].
// Sizes: m, n, k. Buffers: D in FP32, A, B and, for NVFP4, the tiled scales of A and B.
// programs.py defines the capitalised names.
#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/util/packed_stride.hpp>

// This one needs the others first.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "launch.h"

namespace calibration {

using namespace cutlass;
using cute::Int;
using layout::ColumnMajor;
using layout::RowMajor;

#if BITS == 4
using Element = nv_float4_t<float_e2m1_t>;
using Operator = arch::OpClassBlockScaledTensorOp;
#elif defined(WHOLE)
using Element = int8_t;
using Operator = arch::OpClassTensorOp;
#else
using Element = std::conditional_t<BITS == 8, float_e4m3_t, bfloat16_t>;
using Operator = arch::OpClassTensorOp;
#endif
using Sum = std::conditional_t<std::is_integral_v<Element>, int32_t, float>;
constexpr int kAlignment = 128 / BITS;
using Tile = cute::Shape<Int<TILE_M>, Int<TILE_N>, Int<1024 / BITS>>;
using Cluster = cute::Shape<Int<CLUSTER_M>, Int<CLUSTER_N>, Int<1>>;

using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::Sm100, Operator, Tile, Cluster, epilogue::collective::EpilogueTileAuto, Sum, float, void,
    RowMajor, 4, float, RowMajor, 4,
    std::conditional_t<SMS == 2, epilogue::TmaWarpSpecialized2Sm,
                       epilogue::TmaWarpSpecialized1Sm>>::CollectiveOp;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::Sm100, Operator, Element, std::conditional_t<A_K_MAJOR, RowMajor, ColumnMajor>,
    kAlignment, Element, std::conditional_t<B_K_MAJOR, ColumnMajor, RowMajor>, kAlignment, Sum,
    Tile, Cluster, gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    gemm::SCHEDULE>::CollectiveOp;
using Kernel = gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int, int>, Mainloop, Epilogue,
    std::conditional_t<PERSISTENT, gemm::StaticPersistentScheduler, void>>;
using Gemm = gemm::device::GemmUniversalAdapter<Kernel>;

}  // namespace calibration

bool launch(const int* sizes, void* const* buffers) {
  using namespace calibration;
  const int m = sizes[0], n = sizes[1], k = sizes[2];
  Gemm::Arguments arguments{gemm::GemmUniversalMode::kGemm, {m, n, k, 1}};
  auto& inputs = arguments.mainloop;
  inputs.ptr_A = static_cast<decltype(inputs.ptr_A)>(buffers[1]);
  inputs.ptr_B = static_cast<decltype(inputs.ptr_B)>(buffers[2]);
  inputs.dA = make_cute_packed_stride(Kernel::StrideA{}, {m, k, 1});
  inputs.dB = make_cute_packed_stride(Kernel::StrideB{}, {n, k, 1});
#if BITS == 4
  using Scales = Mainloop::Sm1xxBlkScaledConfig;
  inputs.ptr_SFA = static_cast<decltype(inputs.ptr_SFA)>(buffers[3]);
  inputs.ptr_SFB = static_cast<decltype(inputs.ptr_SFB)>(buffers[4]);
  inputs.layout_SFA = Scales::tile_atom_to_shape_SFA(arguments.problem_shape);
  inputs.layout_SFB = Scales::tile_atom_to_shape_SFB(arguments.problem_shape);
#endif
  arguments.epilogue.ptr_D = static_cast<float*>(buffers[0]);
  arguments.epilogue.dD = make_cute_packed_stride(Kernel::StrideD{}, {m, n, 1});
  arguments.hw_info.sm_count = 4;  // So that a persistent block takes several tiles.
  Gemm gemm;
  return gemm.can_implement(arguments) == Status::kSuccess &&
         gemm.run(arguments) == Status::kSuccess;
}
