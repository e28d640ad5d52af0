// One warp's step through one chunk, for 16 columns of the state. With `Mixing` from kernels.h:
//   U = solve (V - from_start K S);  O = from_start Q S + scores U;
//   S <- from_start[last] S + K^T (to_end U).
// S, V and U are held transposed, so that each product's sums are already laid out as the next
// one's operand.
#pragma once

#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {

// A chunk in shared memory, but for V.
struct alignas(kChunkBytes) SharedChunk {
  uint8_t qk[2 * kChunkTokens][kRowBytes];
  Mixing mixing;
};

// V's convolution as a product with one diagonal matrix for each tap. That spares V a trip through
// memory, and gives it transposed.
class ValueConvolution {
 public:
  __device__ explicit ValueConvolution(const uint16_t* first_weight) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = sum_row(2 * half), column = sum_column(4 * half);
      const auto weights = unpack_bf16(load<Words<kTaps / 2>>(first_weight + row * kTaps));
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const float halved = weights[tap] / 2;
        taps_[tap][3 * half] =
            pack_bf16(row == column ? halved : 0, row == column + 1 ? halved : 0);
      }
    }
  }

  // `window` starts `kHistory` tokens before the tile.
  __device__ TileSums operator()(const uint8_t* window, int row_bytes) const {
    TileSums sums{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      add_product<true>(sums, taps_[tap], load_right(window + tap * row_bytes, row_bytes));
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[e] = quick_silu(sums[e]);
    return sums;
  }

 private:
  Fragment taps_[kTaps] = {};
};

// `values(j)` gives a tile of V^T, and `emit` takes each of O in turn.
template <class Values, class Emit>
__device__ void advance(TileSums (&state)[kWidthTiles], const SharedChunk& chunk, Values values,
                        Emit emit) {
  const Mixing& mixing = chunk.mixing;
  const auto q = [&](int i, int j) { return &chunk.qk[i * kTileEdge][j * kTileRowBytes]; };
  const auto k = [&](int i, int j) { return q(kChunkTiles + i, j); };
  const auto tile = [](const Triangle& triangle, int i, int j) {
    return load<Words<4>>(triangle.tiles[triangle_index(i, j)][lane_index()]);
  };

  TileSums rests[kChunkTiles], recalled[kChunkTiles] = {}, outputs[kChunkTiles] = {};
  const float chunk_decay = mixing.from_start[kChunkTokens - 1];
#pragma unroll
  for (int j = 0; j < kWidthTiles; ++j) {
    if (j % 2 == 0) rests[j / 2] = values(j / 2);  // Its SiLU hides behind these products.
    const Fragment narrow = narrow_to_half(state[j]);
#pragma unroll
    for (int i = 0; i < kChunkTiles; ++i) {
      add_product(recalled[i], narrow, load_right(k(i, j), kRowBytes));
      add_product(outputs[i], load_tile(q(i, j), kRowBytes), as_right(narrow));
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) state[j][e] *= chunk_decay;
  }

  TileSums updates[kChunkTiles] = {};
#pragma unroll
  for (int j = 0; j < kChunkTiles; ++j) {
    const float* from_start = mixing.from_start + j * kTileEdge;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      rests[j][e] -= from_start[sum_column(e)] * recalled[j][e];
      outputs[j][e] *= from_start[sum_row(e)];
    }
    const Fragment rest = narrow_to_half(rests[j]);
#pragma unroll
    for (int i = j; i < kChunkTiles; ++i) {
      add_product(updates[i], rest, RightFragment{tile(mixing.solve, i, j)});
    }
  }

#pragma unroll
  for (int j = 0; j < kChunkTiles; ++j) {
    const RightFragment update = as_right(narrow_to_half(updates[j]));
#pragma unroll
    for (int i = j; i < kChunkTiles; ++i)
      add_product(outputs[i], tile(mixing.scores, i, j), update);
#pragma unroll
    for (int e = 0; e < 8; ++e) updates[j][e] *= mixing.to_end[j * kTileEdge + sum_column(e)];
    const Fragment decayed = narrow_to_half(updates[j]);
#pragma unroll
    for (int i = 0; i < kWidthTiles; ++i) {
      add_product(state[i], decayed, load_right_transposed(k(j, i), kRowBytes));
    }
    emit(outputs[j]);
  }
}

}  // namespace thor_trt::gated_delta_net
