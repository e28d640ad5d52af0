// Fills the next caches: the earlier tokens if they are in another buffer, and a prompt's own.
#include "device/base/early_launch.cuh"
#include "ops/gated_attention/head_row.cuh"

namespace thor_trt::gated_attention {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

__global__ void __launch_bounds__(kThreads)
    copy_cache_kernel(const Layer layer, const uint16_t* __restrict__ from,
                      uint16_t* __restrict__ to) {
  constexpr int kVector = kChunkBytes / 2;
  const int64_t cache = cache_offset(layer, blockIdx.z, blockIdx.y);
  const int end = Span(layer, blockIdx.z).start * kWidth, stride = gridDim.x * kThreads * kVector;
  for (int i = (blockIdx.x * kThreads + threadIdx.x) * kVector; i < end; i += stride) {
    store(to + cache + i, load<Words<4>>(from + cache + i));
  }
}

// A warp for each token of each key head.
__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Layer layer) {
  const int token = blockIdx.x * kWarps + threadIdx.x / kWarp, head = blockIdx.y;
  const int sequence = blockIdx.z;
  wait_for_previous_kernel();
  const Span span(layer, sequence);
  if (token >= span.length) return;
  HeadRow key(x_head(layer, sequence, token, 2 * layer.heads + head));
  const HeadRow value(x_head(layer, sequence, token, 2 * layer.heads + layer.key_heads + head));
  key.norm_and_rotate(Rotation(layer, layer.key_gain), span.start + token);
  const int64_t place = cache_offset(layer, span.slot, head) + (span.start + token) * kWidth;
  key.store_at(layer.keys + place);
  value.store_at(layer.values + place);
}

}  // namespace

void copy_cache(const Layer& layer, const uint16_t* from, uint16_t* to, const Gpu& gpu,
                Stream stream) {
  constexpr int kCopiersPerMultiprocessor = 8;
  const int blocks =
      ceil_div(kCopiersPerMultiprocessor * gpu.multiprocessors, layer.batch * layer.key_heads);
  launch_kernel(copy_cache_kernel, dim3(blocks, layer.key_heads, layer.batch), kThreads, 0, stream,
                layer, from, to);
}

void append_to_caches(const Layer& layer, const Gpu& gpu, Stream stream) {
  launch_early(append_kernel, dim3(ceil_div(layer.tokens, kWarps), layer.key_heads, layer.batch),
               kThreads, 0, gpu, stream, layer);
}

}  // namespace thor_trt::gated_attention
