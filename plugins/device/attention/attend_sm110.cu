// Block-sparse attention on Thor, in E4M3 or BF16.
//
// A persistent block has two groups of queries: the halves of a query block, or two of VSA's tiles.
// Each has its scores and its sums in tensor memory, a warp that starts its products, and a softmax
// warp for every 16 rows. The weights replace the scores, which is safe because a warp's products
// run in order. Exponentials bound the speed, so one group takes them while the other multiplies,
// finds its maxima and corrects its sums.
//
// The definition rounds weights relative to the true running maximum, so a correction cannot be put
// off. It is skipped only where it would change none of a warp's rows.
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
  if (threadIdx.x < S::kPerBlock) {
    streams[threadIdx.x].init();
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
    ProductWarp<S>(Group<S>(streams, warp - kFirstProduct, memory)).run(attention);
  } else {
    Loader<S>(attention, streams[warp - kFirstLoad]).run(warp - kFirstLoad);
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
    const int wanted = ceil_div(schedule.batch_heads() * schedule.query_blocks(), S::kPerBlock);
    launch_kernel(attend_sm110_kernel<S>, std::min(wanted, gpu.multiprocessors), Warps<S>::kThreads,
                  S::kPerBlock * sizeof(S), stream, attention);
  });
}

}  // namespace thor_trt
