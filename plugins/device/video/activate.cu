// y = activation(x + residual), as a pass of its own. A run of lanes takes each pixel. A norm goes
// over the pixel twice, the second time in the L1 cache.
#include <algorithm>

#include "device/video/frames.cuh"

namespace thor_trt::video {
namespace {

constexpr int kThreads = 256, kBlocksPerMultiprocessor = 16, kVectorsPerLane = 2;

struct Pixel {
  int frame, row, column;
};

// `scale` is the pixel's `inverse_length`, which only a norm reads.
__device__ Channels activated(Channels values, const Output& out, int channel, float scale) {
  if (out.activation == Activation::kRelu) {
#pragma unroll
    for (float& value : values.items) value = max_or_nan(value, 0);
  } else if (out.gain) {
    const Channels gain = load_constants(out.gain + channel);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] *= scale * gain[i];
    if (out.activation == Activation::kNormSilu) {
#pragma unroll
      for (float& value : values.items) value *= logistic(value);
    }
  }
  return values;
}

// The residual's channels are repeated until they fill 2x2 pixels of `time_factor` frames.
__device__ Channels repeated(const Activate& args, Pixel at, int channel) {
  const Frames& from = args.out.residual;
  const int times = args.time_factor, block = 4 * times;
  const int frame = at.frame + from.slots * times - args.out.frames;
  const uint16_t* source =
      frame_at(from, frame / times) + pixel_offset(from, at.row / 2, at.column / 2);
  if (from.channels == args.x.channels) return load_channels(source + channel);
  const int place = frame % times * 4 + at.row % 2 * 2 + at.column % 2;
  const uint32_t copies = args.x.channels * block / from.channels;
  Channels values;
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    values[i] = bf16_to_float(source[((channel + i) * block + place) / copies]);
  return values;
}

// A block of the residual's pixels becomes channels, and runs of those are averaged.
__device__ Channels averaged(const Activate& args, Pixel at, int channel) {
  const Frames& from = args.out.residual;
  const int times = args.time_factor, step = from.height / args.x.height;
  const int block = times * step * step, run = from.channels * block / args.x.channels;
  const int first_frame = (at.frame - args.out.frames) * times + from.slots;
  const int step_bits = step - 1, block_bits = __ffs(block) - 1;  // Each factor is 1 or 2.
  Channels values{};
  for (int member = 0; member < run; ++member) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const int index = (channel + i) * run + member, place = index & (block - 1);
      const int frame = first_frame + (place >> 2 * step_bits);
      if (frame < 0) continue;
      const int64_t pixel = pixel_offset(from, at.row * step + (place >> 1 & step_bits),
                                         at.column * step + (place & step_bits));
      values[i] += bf16_to_float(frame_at(from, frame)[pixel + (index >> block_bits)]);
    }
  }
#pragma unroll
  for (float& value : values.items) value /= run;
  return values;
}

template <Shortcut kShortcut>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(const __grid_constant__ Activate args, int lanes) {
  const Output& out = args.out;
  const int frame = blockIdx.y, channels = args.x.channels, pixels = args.x.height * args.x.width;
  const uint16_t *x = frame_at(args.x, frame),
                 *residual = frame_at(out.residual, kShortcut == Shortcut::kSame ? frame : 0);
  uint16_t *sums = frame_at(out.sums, frame), *y = frame_at(out.y, frame);
  const int block_pixels = kThreads / lanes, first_channel = threadIdx.x % lanes * kVector;

  for (int first = blockIdx.x * block_pixels; first < pixels; first += gridDim.x * block_pixels) {
    const int pixel = first + threadIdx.x / lanes, end = pixel < pixels ? channels : 0;
    const int64_t offset = int64_t{pixel} * channels;
    const auto sum_at = [&](int channel) {
      Channels values = load_channels(x + offset + channel);
      if (!residual) return values;
      const Pixel at{frame, pixel / args.x.width, pixel % args.x.width};
      const Channels added = kShortcut == Shortcut::kRepeat ? repeated(args, at, channel)
                             : kShortcut == Shortcut::kAverage
                                 ? averaged(args, at, channel)
                                 : load_channels(residual + offset + channel);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] += added[i];
      return values;
    };
    float squares = 0;
    if (out.gain) {
      for (int channel = first_channel; channel < end; channel += lanes * kVector) {
        const Channels values = sum_at(channel);
#pragma unroll
        for (float value : values.items) squares = fmaf(value, value, squares);
      }
      for (int step = 1; step < lanes; step *= 2)
        squares += __shfl_xor_sync(kAllLanes, squares, step);
    }
    for (int channel = first_channel; channel < end; channel += lanes * kVector) {
      const Channels values = sum_at(channel);
      if (sums) store_channels(sums + offset + channel, values);
      store_channels(y + offset + channel,
                     activated(values, out, channel, inverse_length(squares)));
    }
  }
}

}  // namespace

void activate(const Activate& args, const Gpu& gpu, Stream stream) {
  int lanes = 1;
  while (lanes < kWarp && 2 * lanes * kVectorsPerLane * kVector <= args.x.channels) lanes *= 2;
  const int blocks = std::min(ceil_div(args.x.height * args.x.width, kThreads / lanes),
                              kBlocksPerMultiprocessor * gpu.multiprocessors);
  const auto kernel = args.shortcut == Shortcut::kRepeat    ? activate_kernel<Shortcut::kRepeat>
                      : args.shortcut == Shortcut::kAverage ? activate_kernel<Shortcut::kAverage>
                                                            : activate_kernel<Shortcut::kSame>;
  launch_kernel(kernel, dim3(blocks, args.out.frames), kThreads, 0, stream, args, lanes);
}

}  // namespace thor_trt::video
