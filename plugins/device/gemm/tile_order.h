// The order of a split-N GEMM's tiles: shard by shard, and within a shard row by row.
#pragma once

#include "device/gemm/gemm.h"

namespace thor_trt {

class TileOrder {
 public:
  struct Corner {
    int row, column;
  };

  // Shards are whole tiles, so there may be fewer of them than were asked for.
  TileOrder(const Gemm& gemm, int tile_rows, int tile_columns)
      : tile_rows_(tile_rows),
        tile_columns_(tile_columns),
        down_(static_cast<int>(ceil_div(gemm.a.rows, tile_rows))),
        across_(static_cast<int>(ceil_div(gemm.b.rows, tile_columns))),
        shard_width_(ceil_div(across_, gemm.shards)) {}

  constexpr int count() const { return down_ * across_; }
  constexpr int shards() const { return ceil_div(across_, shard_width_); }

  constexpr Corner operator[](int tile) const {
    const int first = tile / (down_ * shard_width_) * shard_width_;
    const int width = across_ - first < shard_width_ ? across_ - first : shard_width_;
    const int index = tile - first * down_;
    return {index / width * tile_rows_, (first + index % width) * tile_columns_};
  }

 private:
  int tile_rows_, tile_columns_;
  int down_, across_, shard_width_;  // In tiles.
};

}  // namespace thor_trt
