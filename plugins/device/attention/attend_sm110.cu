// Block-sparse attention on Thor, in eight bits or BF16.
//
// A persistent block has two groups of queries: the halves of a span, or two of VSA's tiles.
// Each has its scores and its sums in tensor memory, a warp that starts its products, and a softmax
// warp for every 16 rows. The weights replace the scores, which is safe because a warp's products
// run in order. The softmax bounds the speed, so one group weighs while the other multiplies,
// finds its maxima and corrects its sums.
//
// A warp corrects its sums only if a row's reference or V's scale has changed, and the definition
// makes both rare.
#include "device/attention/attend_sm110_groups.cuh"

namespace thor_trt {
namespace {

using namespace attend_sm110_parts;

// Softmax warps come first, then those that multiply, then those that load.
template <class S>
struct Warps {
  static constexpr int kFirstProduct = kGroups * S::kSoftmaxWarps;
  static constexpr int kFirstLoad = kFirstProduct + kGroups;
  static constexpr int kThreads = (kFirstLoad + S::kPerBlock) * kWarp;
};

template <class S>
__global__ __launch_bounds__(Warps<S>::kThreads, 1) void attend_sm110_kernel(
    const __grid_constant__ Attention attention) {
  constexpr int kFirstProduct = Warps<S>::kFirstProduct, kFirstLoad = Warps<S>::kFirstLoad;
  S* streams = dynamic_shared<S>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const Schedule<S::kVsa> schedule(attention);
  const bool shared = S::kVsa || __any_sync(kAllLanes, schedule.shares_keys(schedule.kept()));
  if (threadIdx.x < S::kPerBlock) {
    streams[threadIdx.x].init(shared);
    cutlass::arch::fence_barrier_init();
  }
  tcgen05::Allocator<1> allocator;
  if (warp == kFirstProduct) allocator.allocate(tcgen05::kColumns, &streams->tensor_memory);
  tcgen05::sync_block();
  const uint32_t memory = __shfl_sync(kAllLanes, streams->tensor_memory, 0);

  if (warp < kFirstProduct) {
    const Group<S> group(streams, warp / S::kSoftmaxWarps, memory);
    SoftmaxWarp<S>(group, warp % S::kSoftmaxWarps).run(attention);
  } else if (warp < kFirstLoad) {
    ProductWarp<S>(Group<S>(streams, warp - kFirstProduct, memory), shared).run(attention);
  } else {
    Loader<S>(attention, streams[warp - kFirstLoad]).run(warp - kFirstLoad, shared);
  }
  // The softmax has awaited each group's last signal, so none is still on its way.
  tcgen05::sync_block();
  if (warp == kFirstProduct) {
    allocator.release_allocation_lock();
    allocator.free(memory, tcgen05::kColumns);
  }
}

}  // namespace

void attend_sm110(const Attention& attention, const Gpu& gpu, Stream stream) {
  for_mode(attention, [&](auto format, auto vsa) {
    using S = KeyStream<decltype(format)::value, decltype(vsa)::value>;
    static_assert(S::kPerBlock * sizeof(S) <= 227 << 10);
    const Schedule<S::kVsa> schedule(attention);
    const int wanted = ceil_div(schedule.batch_heads() * schedule.spans(), S::kPerBlock);
    launch_kernel(attend_sm110_kernel<S>, std::min(wanted, gpu.multiprocessors), Warps<S>::kThreads,
                  S::kPerBlock * sizeof(S), stream, attention);
  });
}

}  // namespace thor_trt
