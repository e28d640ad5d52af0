// What the tuned kernels keep in shared memory of their input.
//
// A patch is one group of channels of one frame, for a tile's pixels and the halo around them. It
// is loaded once, and serves all of that frame's taps: each tap only moves the start of the tensor
// cores' descriptor, whose groups of eight rows are the lines of the patch. The swizzle follows the
// address, so any pixel can be the start.
//
// To halve the size, a frame is four patches, each of every other row and column.
#pragma once

#include "device/base/tensor_copy.cuh"
#include "device/base/tensor_map.cuh"
#include "ops/video_conv/tiles.cuh"

namespace thor_trt::video_conv {

constexpr int kMostTaps = 3, kMostHalo = kMostTaps - 1, kSwizzleSpan = 8 * kGroupBytes;

constexpr int patch_capacity(int rows, int columns) {
  return round_up((rows + kMostHalo) * (columns + kMostHalo) * kGroupBytes, kSwizzleSpan);
}

struct Patches {
  Patches(const Conv& conv, int tile_rows, int tile_columns)
      : stride(1 + (conv.kernel.resample == Resample::kHalfSize)) {
    const int halo = (conv.kernel.taps - 1) / stride;
    const cuuint32_t rows = tile_rows + halo, columns = tile_columns + halo, step = stride;
    tap_rows = stride * conv.depth_groups * conv.columns;
    line_bytes = columns * kGroupBytes;
    bytes = rows * line_bytes;
    shallow = conv.x.channels <= kGroup / 2;
    const video::Frames& x = conv.x;
    map = encode_tensor_map<4>(x.data, /*unit_bytes=*/1,
                               {cuuint64_t(2 * x.channels), cuuint64_t(x.width),
                                cuuint64_t(x.height), cuuint64_t(x.slots)},
                               {kGroupBytes, columns * step, rows * step, 1},
                               CU_TENSOR_MAP_SWIZZLE_64B, {1, step, step, 1, 1});
  }

  __device__ int planes() const { return stride * stride; }

  // How many taps a patch serves along a side. `parity` is its plane's along that side.
  __device__ int taps(const Conv& conv, int parity) const {
    return stride == 1 ? conv.kernel.taps : 2 - parity;
  }

  // Of one group of one frame, in all of a tile.
  __device__ static int groups(const Conv& conv, const Tile& tile) {
    return (conv.kernel.time_taps - first_time_tap(conv, tile)) * conv.depth_groups;
  }

  // Calls load_patch(byte, column, row, slot) for each patch of a tile, and after each
  // load_weights(row, taps) for each line of its taps, whose weights are `tap_rows` apart.
  template <class LoadPatch, class LoadWeights>
  __device__ void walk(const Conv& conv, const Tile& tile, LoadPatch load_patch,
                       LoadWeights load_weights) const {
    const int row = tile.row * stride - padding(conv.kernel, tile.phase / 2);
    const int column = tile.column * stride - padding(conv.kernel, tile.phase % 2);
#pragma unroll 1
    for (int time = first_time_tap(conv, tile); time < conv.kernel.time_taps; ++time) {
      const int slot = video::slot_of(conv.x, input_frame(conv, tile, time));
#pragma unroll 1
      for (int group = 0; group < conv.depth_groups; ++group) {
#pragma unroll 1
        for (int plane = 0; plane < planes(); ++plane) {
          load_patch(group * kGroupBytes, column + plane % 2, row + plane / 2, slot);
#pragma unroll 1
          for (int i = plane / 2; i < conv.kernel.taps; i += stride)
            load_weights(weight_row(conv, tile, time, i, plane % 2, group), taps(conv, plane % 2));
        }
      }
    }
  }

  CUtensorMap map;
  int stride, tap_rows, line_bytes, bytes;
  bool shallow;  // Whether x has only half of a group.
};

// Calls `launch` with the tile's channels as a constant.
template <int kColumns = kWidestTile, class Launch>
void with_tile_columns(const Conv& conv, Launch launch) {
  if (tile_columns(conv) == kColumns) return launch(std::integral_constant<int, kColumns>{});
  if constexpr (kColumns > kGroup) with_tile_columns<kColumns - kGroup>(conv, launch);
}

}  // namespace thor_trt::video_conv
