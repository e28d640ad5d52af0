// From a warp's sums to memory: the bias, the residual and the activation.
//
// The sums lie as mma.sync, wgmma and tcgen05.ld leave them, with 16 rows for a warp. Those are two
// lines of eight pixels. The weights' rows are stored in such an order that a thread has eight
// neighbouring channels of each group, so it reads and writes whole vectors with no shuffle.
#pragma once

#include "device/video/frames.cuh"
#include "ops/video_conv/video_conv.h"

namespace thor_trt::video_conv {

constexpr int kLinePixels = 8, kLinesPerWarp = 2;

struct Tile {
  int frame, phase, row, column, channel;  // The first of each.
};

// A norm's gain, for shared memory.
template <int kColumns>
struct Gains {
  alignas(kChunkBytes) float values[kColumns];

  // From all of a block's threads, before a barrier.
  __device__ void fetch(const video::Output& out) {
    if (out.gain && threadIdx.x < kColumns)
      values[threadIdx.x] = threadIdx.x < out.y.channels ? out.gain[threadIdx.x] : 0;
  }
};

// `row` and `column` are those of the warp's first pixel in the tile.
template <int kColumns>
class Epilogue {
 public:
  using Sums = float[kColumns / 2];

  __device__ Epilogue(const Conv& conv, const Tile& tile) : conv_(conv), tile_(tile) {
    const bool doubles = conv.kernel.resample == Resample::kDoubleRate;
    const int frame = doubles ? 2 * tile.frame + tile.phase : tile.frame;
    residual_ = video::frame_at(conv.out.residual, frame);
    sums_ = video::frame_at(conv.out.sums, frame);
    y_ = video::frame_at(conv.out.y, frame);
  }

  // The bias and the residual, to which the products are added. They are fetched first, while
  // there are registers for all the loads to be in flight at once.
  __device__ __forceinline__ void start(Sums& sums, int row, int column) const {
    const int channels = conv_.out.y.channels;
    Words<4> words[kLinesPerWarp][kGroups] = {};
    if (residual_) {
#pragma unroll
      for (int line = 0; line < kLinesPerWarp; ++line) {
        const Pixel pixel = locate(row + line, column);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (pixel.has(group))
            words[line][group] = load<Words<4>>(residual_ + pixel.offset + group * kGroup);
        }
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int channel = min(own_channel() + group * kGroup, channels - video::kVector);
      const auto bias = video::load_constants(conv_.bias + tile_.phase * channels + channel);
#pragma unroll
      for (int line = 0; line < kLinesPerWarp; ++line) {
        const video::Channels residual = unpack_bf16(words[line][group]);
#pragma unroll
        for (int i = 0; i < video::kVector; ++i)
          sums[place(line, group, i)] = bias[i] + residual[i];
      }
    }
  }

  // With ReLU, or no activation.
  __device__ __forceinline__ void write(const Sums& sums, int row, int column) const {
    const float floor = conv_.out.activation == video::Activation::kRelu ? 0 : -INFINITY;
#pragma unroll
    for (int line = 0; line < kLinesPerWarp; ++line) {
      store_line(sums, line, locate(row + line, column), [&](video::Channels& values, int) {
#pragma unroll
        for (float& value : values.items) value = max_or_nan(value, floor);
      });
    }
  }

  // With the norm and SiLU, which is h + h tanh(h) for half of its argument.
  __device__ __forceinline__ void write_normed(const Sums& sums, int row, int column,
                                               const Gains<kColumns>& gains) const {
#pragma unroll
    for (int line = 0; line < kLinesPerWarp; ++line) {
      const Pixel pixel = locate(row + line, column);
      float total = 0;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < video::kVector; ++i)
          squares = fmaf(sums[place(line, group, i)], sums[place(line, group, i)], squares);
        total += pixel.has(group) ? squares : 0;
      }
      const float scale = video::inverse_length(sum_over_lanes<4>(total)) / 2;
      store_line(sums, line, pixel, [&](video::Channels& values, int group) {
        const auto gain = load<video::Channels>(gains.values + own_channel() + group * kGroup);
#pragma unroll
        for (int i = 0; i < video::kVector; ++i) {
          const float half = values[i] * (scale * gain[i]);
          values[i] = fmaf(half, __tanhf(half), half);
        }
      });
    }
  }

 private:
  static constexpr int kGroups = kColumns / kGroup, kGroupsAtOnce = kGroups % 3 ? 2 : 3;

  struct Pixel {
    int64_t offset;  // Of this thread's first channel.
    int channels;    // From there on. There are none outside the picture.

    __device__ bool has(int group) const { return group * kGroup < channels; }
  };

  __device__ static constexpr int place(int line, int group, int i) {
    return 16 * group + i / 2 * 4 + 2 * line + i % 2;
  }

  template <class Activate>
  __device__ __forceinline__ void store_line(const Sums& sums, int line, Pixel pixel,
                                             Activate activate) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // This branch also keeps the compiler from starting more work than it has registers for.
      if (group % kGroupsAtOnce == 0 && !pixel.has(group)) return;
      const int64_t offset = pixel.offset + group * kGroup;
      video::Channels values;
#pragma unroll
      for (int i = 0; i < video::kVector; ++i) values[i] = sums[place(line, group, i)];
      store_if(sums_ && pixel.has(group), sums_ + offset, values);
      activate(values, group);
      store_if(pixel.has(group), y_ + offset, values);
    }
  }

  // With no branch, so that the compiler can interleave the work for many stores.
  __device__ static void store_if(bool wanted, uint16_t* address, const video::Channels& values) {
    const Words<4> words = pack_bf16<video::kVector>(values.items);
    asm volatile(
        "{\n"
        ".reg .pred wanted;\n"
        "setp.ne.u32 wanted, %5, 0;\n"
        "@wanted st.global.v4.b32 [%0], {%1, %2, %3, %4};\n"
        "}" ::"l"(address),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(uint32_t{wanted})
        : "memory");
  }

  __device__ int own_channel() const { return tile_.channel + lane_index() % 4 * video::kVector; }

  __device__ Pixel locate(int row, int column) const {
    row += tile_.row, column += tile_.column + lane_index() / 4;
    const bool inside = row < conv_.height && column < conv_.width;
    if (conv_.kernel.resample == Resample::kDoubleSize)
      row = 2 * row + tile_.phase / 2, column = 2 * column + tile_.phase % 2;
    const video::Frames& y = conv_.out.y;
    return {video::pixel_offset(y, row, column) + own_channel(),
            inside ? y.channels - own_channel() : 0};
  }

  const Conv& conv_;
  const Tile tile_;
  const uint16_t* residual_;
  uint16_t *sums_, *y_;
};

}  // namespace thor_trt::video_conv
