// Compiles only if our declarations of cuBLASLt agree with NVIDIA's. THOR_TRT_CONSTANTS holds a
// SAME(name) for each constant of ours.
#include <cublasLt.h>

#include <type_traits>

#include "ops/fused_linear/cublaslt/cublaslt_api.h"

namespace ours = thor_trt::cublaslt;

#define SAME(name) static_assert(int64_t{ours::name} == int64_t{::name}, #name);
THOR_TRT_CONSTANTS

using Ours = ours::HeuristicResult;
using Theirs = cublasLtMatmulHeuristicResult_t;
static_assert(sizeof(ours::Algorithm) == sizeof(cublasLtMatmulAlgo_t));
static_assert(sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs));
static_assert(offsetof(Ours, workspace_bytes) == offsetof(Theirs, workspaceSize));
static_assert(offsetof(Ours, status) == offsetof(Theirs, state));

template <class A, class B>
constexpr bool kPassedAlike =
    sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;

template <class A, class... As, class B, class... Bs>
constexpr bool called_alike(A (*)(As...), B (*)(Bs...)) {
  return kPassedAlike<A, B> && (kPassedAlike<As, Bs> && ...);
}

#define CALLED_ALIKE(name) \
  static_assert(called_alike(decltype(ours::Api::name){}, &cublasLt##name), #name);
THOR_TRT_FUNCTIONS
