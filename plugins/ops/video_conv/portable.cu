// The convolution as a GEMM on mma.sync. A block takes 8x16 pixels and 64 channels, and gathers
// the pixels afresh for each tap.
#include "ops/video_conv/tiles.cuh"

namespace thor_trt::video_conv {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp, kStages = 4;
constexpr int kRows = kWarps * kLinesPerWarp, kHalves = 2, kColumns = 64;
constexpr int kHalfPixels = kRows * kLinePixels, kChunks = kGroupBytes / kChunkBytes;

struct Stage {
  uint8_t x[kHalves * kHalfPixels][kGroupBytes], weight[kColumns][kGroupBytes];
};

// As the weights are stored.
__device__ int swizzled(int row, int chunk) { return (chunk ^ row / 2 % kChunks) * kChunkBytes; }

// A thread's share of the copies. It goes through the taps, and through the groups of each.
class Loader {
 public:
  __device__ Loader(const Conv& conv, const Tile& tile) : conv_(conv), tile_(tile) {
    const int time_tap = first_time_tap(conv, tile);
    tap_ = time_tap * conv.kernel.taps * conv.kernel.taps;
    weight_ = conv.weight + chunk() * kChunkBytes +
              int64_t{weight_row(conv, tile, time_tap, 0, 0, 0) + first_row()} * kGroupBytes;
  }

  __device__ void load_next(Stage& stage) {
    if (group_ == 0) find_pixels();
    const int channel = group_ * kGroup + chunk() * video::kVector;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int row = first_row() + i * kRowStep;
      const bool inside = pixels_[i] && channel < conv_.x.channels;
      copy_chunk_async(stage.x[row] + swizzled(row, chunk()),
                       inside ? pixels_[i] + channel : conv_.x.data, inside);
    }
#pragma unroll
    for (int row = 0; row < kColumns; row += kRowStep) {
      const bool inside = tile_.channel + row < conv_.columns;
      copy_chunk_async(stage.weight[first_row() + row] + chunk() * kChunkBytes,
                       inside ? weight_ + row * kGroupBytes : conv_.weight, inside);
    }
    weight_ += conv_.columns * kGroupBytes;
    if (++group_ == conv_.depth_groups) group_ = 0, ++tap_;
  }

 private:
  static constexpr int kRowStep = kThreads / kChunks, kPixels = kHalves * kHalfPixels / kRowStep;
  static_assert(kRowStep == kGroup);

  __device__ static int chunk() { return threadIdx.x % kChunks; }
  __device__ static int first_row() { return threadIdx.x / kChunks; }

  __device__ void find_pixels() {
    const Kernel& kernel = conv_.kernel;
    const video::Frames& x = conv_.x;
    const int stride = 1 + (kernel.resample == Resample::kHalfSize), line = tap_ / kernel.taps;
    const int down = line % kernel.taps - padding(kernel, tile_.phase / 2);
    const int across = tap_ % kernel.taps - padding(kernel, tile_.phase % 2);
    const uint16_t* frame = video::frame_at(x, input_frame(conv_, tile_, line / kernel.taps));
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const int pixel = first_row() + i * kRowStep, half = pixel / kHalfPixels;
      const int row = (tile_.row + pixel / kLinePixels % kRows) * stride + down;
      const int column =
          (tile_.column + half * kLinePixels + pixel % kLinePixels) * stride + across;
      const bool inside = row >= 0 && row < x.height && column >= 0 && column < x.width;
      pixels_[i] = inside ? frame + video::pixel_offset(x, row, column) : nullptr;
    }
  }

  const Conv& conv_;
  const Tile tile_;
  const uint8_t* weight_;
  const uint16_t* pixels_[kPixels];
  int tap_, group_ = 0;
};

__global__ void __launch_bounds__(kThreads)
    convolve_kernel(const __grid_constant__ Conv conv, const TileOrder order) {
  __shared__ __align__(128) Stage stages[kStages];
  const Tile tile = order.tile(conv, blockIdx.x, 0);
  const int warp = threadIdx.x / kWarp, lane = lane_index();
  const int frame_steps = conv.kernel.taps * conv.kernel.taps * conv.depth_groups;
  const int first = first_time_tap(conv, tile) * frame_steps;
  const int end = conv.kernel.time_taps * frame_steps;
  const Epilogue<kColumns> epilogue(conv, tile);
  Loader loader(conv, tile);
  float sums[kHalves][kColumns / 2];
#pragma unroll
  for (int half = 0; half < kHalves; ++half)
    epilogue.start(sums[half], warp * kLinesPerWarp, half * kLinePixels);

  for (int ahead = first; ahead < end + kStages - 1; ++ahead) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (ahead < end) loader.load_next(stages[ahead % kStages]);
    commit_copies();
    const int step = ahead - (kStages - 1);
    if (step < first) continue;
    const Stage& stage = stages[step % kStages];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      Fragment x[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int pixel = half * kHalfPixels + warp * kTileEdge + lane % kTileEdge;
        x[half] = load_matrices(stage.x[pixel] + swizzled(pixel, chunk + lane / kTileEdge));
      }
#pragma unroll
      for (int column = 0; column < kColumns; column += kTileEdge) {
        const int row = column + lane % 8 + lane / 16 * 8;
        const auto weight = load_matrices(stage.weight[row] + swizzled(row, chunk + lane / 8 % 2));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          mma_16x8x16<true>(&sums[half][column / 2], x[half], weight[0], weight[1]);
          mma_16x8x16<true>(&sums[half][column / 2 + 4], x[half], weight[2], weight[3]);
        }
      }
    }
  }
#pragma unroll
  for (int half = 0; half < kHalves; ++half)
    epilogue.write(sums[half], warp * kLinesPerWarp, half * kLinePixels);
}

}  // namespace

void convolve_portable(const Conv& conv, const Gpu& gpu, Stream stream) {
  const TileOrder order(conv, kRows, kHalves * kLinePixels, kColumns, /*blocks=*/1, gpu);
  launch_kernel(convolve_kernel, order.teams(), kThreads, 0, stream, conv, order);
}

}  // namespace thor_trt::video_conv
