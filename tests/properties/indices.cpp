// The index arithmetic that kernels share, compiled for the host so that Python can call it.
#include "device/attention/vsa_grid.h"
#include "device/gemm/tile_order.h"
#include "device/packing/mxfp8.h"

using namespace thor_trt;

// Writes each tile's row and column, in order, and gives their count.
extern "C" int tile_corners(int rows, int columns, int tile_rows, int tile_columns, int shards,
                            int* corners) {
  Gemm gemm;
  gemm.a.rows = rows;
  gemm.b.rows = columns;
  gemm.shards = shards;
  const TileOrder order(gemm, tile_rows, tile_columns);
  for (int tile = 0; tile < order.count(); ++tile) {
    *corners++ = order[tile].row;
    *corners++ = order[tile].column;
  }
  return order.count();
}

// Writes the token in each slot of each tile, and gives the count of slots.
extern "C" int vsa_tokens(int frames, int height, int width, int* tokens) {
  const TokenGrid grid{frames, height, width};
  for (int slot = 0; slot < grid.tiles() * kTileTokens; ++slot) {
    tokens[slot] = grid.token(grid.tile(slot / kTileTokens), slot % kTileTokens);
  }
  return grid.tiles() * kTileTokens;
}

extern "C" int64_t mxfp8_scale_offset(int tokens, int head, int token, int channel) {
  const Mxfp8Operand operand{nullptr, nullptr, tokens};
  return operand.tile_offset(head, token) + operand.in_tile(token, channel);
}
