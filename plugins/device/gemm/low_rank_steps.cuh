// The steps that a GEMM's low-rank term adds to a tile, and their operands for TMA.
#pragma once

#include <type_traits>

#include "device/base/tensor_map.cuh"
#include "device/gemm/gemm.h"

namespace thor_trt {

static_assert(2 * LowRank::kStepRanks == kSwizzledRowBytes);

struct LowRankOperands {
  LowRankOperands(const LowRank& term, int a_box_rows, int b_box_rows) : term(term) {
    if (!term.first_steps) return;
    a = make_tensor_map(term.a, a_box_rows);
    b = make_tensor_map(term.b, b_box_rows);
  }

  CUtensorMap a{}, b{};
  LowRank term;
};

// A pipeline's `Problem` has such a term if it has a member `low_rank` of that type.
template <class Problem, class = void>
constexpr bool kHasLowRank = false;
template <class Problem>
constexpr bool kHasLowRank<Problem, std::void_t<decltype(Problem::low_rank)>> = true;

template <class Problem>
__device__ LowRank::Steps low_rank_steps(const Problem& problem, int column, int width) {
  if constexpr (kHasLowRank<Problem>) {
    return problem.low_rank.term.steps(column, width);
  } else {
    return {};
  }
}

}  // namespace thor_trt
