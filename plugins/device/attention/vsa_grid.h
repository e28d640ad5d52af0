// VSA's tiles of 4x4x4 tokens. A tile's tokens fill its first slots in their own order.
#pragma once

#include <cstdint>

namespace thor_trt {

constexpr int kTileTokens = 64;
constexpr int kMaxVsaTiles = 3072;  // Eight rows of scores fit any GPU's shared memory.

struct TokenGrid {
  static constexpr int kEdge = 4;

  struct Tile {
    int first_token, frames, height, width;

    constexpr int size() const { return frames * height * width; }
  };

  int32_t frames = 0, height = 0, width = 0;

  constexpr int tokens() const { return frames * height * width; }
  constexpr int tiles() const { return along(frames) * along(height) * along(width); }

  constexpr Tile tile(uint32_t index) const {
    const int x = index % along(width) * kEdge, y = index / along(width) % along(height) * kEdge;
    const int f = index / along(width) / along(height) * kEdge;
    return {(f * height + y) * width + x, extent(frames - f), extent(height - y),
            extent(width - x)};
  }

  // -1 for a pad.
  constexpr int token(const Tile& tile, int slot) const {
    const int row = slot / tile.width, frame = row / tile.height;
    const int offset = (frame * height + row % tile.height) * width + slot % tile.width;
    return frame < tile.frames ? tile.first_token + offset : -1;
  }

 private:
  static constexpr uint32_t along(uint32_t size) { return (size + kEdge - 1) / kEdge; }
  static constexpr int extent(int left) { return left < kEdge ? left : kEdge; }
};

}  // namespace thor_trt
