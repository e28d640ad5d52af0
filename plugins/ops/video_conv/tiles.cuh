// The order of tiles, and which frames and weights a tile reads.
#pragma once

#include "ops/video_conv/epilogue.cuh"

namespace thor_trt::video_conv {

// A team is `blocks` tiles that lie side by side, and so need the same weights. All that reads the
// same pixels runs at about the same time, so that they come from memory once. The exception is
// weights too large to stay in L2, whose channels are taken one tile's worth at a time.
class TileOrder {
 public:
  TileOrder(const Conv& conv, int rows, int columns, int channels, int blocks, const Gpu& gpu)
      : rows_(rows),
        columns_(columns),
        channels_(channels),
        blocks_(blocks),
        across_(ceil_div(conv.width, columns)),
        places_(ceil_div(across_ * ceil_div(conv.height, rows), blocks)) {
    const int channel_tiles = ceil_div(conv.columns, channels);
    together_ = 3 * weight_bytes(conv) <= gpu.l2_bytes ? channel_tiles : 1;
    const int64_t teams = int64_t{places_} * channel_tiles * conv.kernel.phases * conv.frames;
    require(teams < 1 << 30, "the output is too large; convolve fewer frames at a time");
    teams_ = static_cast<int>(teams);
  }

  __host__ __device__ int teams() const { return teams_; }

  // A team's last tile may lie below the picture.
  __device__ Tile tile(const Conv& conv, uint32_t team, int rank) const {
    const auto take = [&](uint32_t count) {
      const int digit = team % count;
      team /= count;
      return digit;
    };
    const int near = take(together_), phase = take(conv.kernel.phases), frame = take(conv.frames);
    const int place = take(places_) * blocks_ + rank;
    return {frame, phase, place / across_ * rows_, place % across_ * columns_,
            (near + static_cast<int>(team)) * channels_};
  }

 private:
  int rows_, columns_, channels_, blocks_, across_, places_, together_, teams_;
};

// The frame of x that a tile's time tap reads.
__device__ inline int input_frame(const Conv& conv, const Tile& tile, int time_tap) {
  return (tile.frame + 1) * conv.kernel.time_stride - conv.kernel.time_taps + time_tap;
}

// Frames before the video's first are zero, so their taps are skipped.
__device__ inline int first_time_tap(const Conv& conv, const Tile& tile) {
  const int seen = min(video::frames_seen(conv.x), conv.kernel.time_taps);
  return max(-seen - input_frame(conv, tile, 0), 0);
}

// Of the weights for the tile's first channel, in rows of one group.
__device__ inline int weight_row(const Conv& conv, const Tile& tile, int time_tap, int row_tap,
                                 int column_tap, int group) {
  const Kernel& kernel = conv.kernel;
  const int tap =
      ((tile.phase * kernel.time_taps + time_tap) * kernel.taps + row_tap) * kernel.taps +
      column_tap;
  return (tap * conv.depth_groups + group) * conv.columns + tile.channel;
}

// How many rows or columns before a pixel its first tap lies. `phase` is along that side.
__device__ inline int padding(const Kernel& kernel, int phase) {
  if (kernel.resample == Resample::kDoubleSize) return 1 - phase;
  return kernel.resample == Resample::kHalfSize ? 0 : kernel.taps / 2;
}

}  // namespace thor_trt::video_conv
