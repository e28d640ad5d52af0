// What a warp of the tuned prefill kernels does for its 16 rows: all but the products.
#pragma once

#include <cfloat>

#include "device/base/early_launch.cuh"
#include "ops/gated_attention/key_ring.cuh"

namespace thor_trt::gated_attention {

// A block's queries, then its gates, and at last its output.
struct alignas(1024) RowPanels {
  static constexpr int kPanelBytes = kTunedBlockRows * kSwizzledRowBytes;
  uint8_t panels[kPanels][kPanelBytes];
};

class WarpRows {
 public:
  // `row` counts within the block, and is the same in all lanes.
  __device__ WarpRows(const Layer& layer, const BlockWork& work, RowPanels& panels, int row)
      : layer_(layer),
        work_(work),
        memory_(panels.panels[0] + row * kSwizzledRowBytes),
        first_row_(work.first_row + row) {}

  // The last key that one of the 16 rows sees.
  __device__ int last_key(int row) const {
    return work_.span.start + (first_row_ + row) / layer_.group();
  }

  __device__ void start_staging_queries() const {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(layer_.query_gain + own_feature()));
    start_staging(0);
  }

  // Norms and rotates them where they are. Rows of padding hold anything, which stays in its row.
  __device__ __forceinline__ void prepare_queries() const {
    Floats<2> squares{}, factors;
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll 4
    for (int index = 0; index < kWidthTiles; ++index) {
      const auto q = unpack_bf16(tile(index));
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[i / 2 % 2] += q[i] * q[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      factors[half] = rsqrtf(sum_over_lanes<4>(squares[half]) / kWidth + layer_.epsilon);
    const auto normed = [&](int index) {
      const float* gain = layer_.query_gain + index * kTileEdge + sum_column(0);
      const float2 gains[] = {__ldg(reinterpret_cast<const float2*>(gain)),
                              __ldg(reinterpret_cast<const float2*>(gain + 8))};
      auto q = unpack_bf16(tile(index));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        q[i] = q[i] * factors[i / 2 % 2] * (i % 2 ? gains[i / 4].y : gains[i / 4].x);
      return q;
    };

    constexpr int kPairTiles = kRotaryPairs / kTileEdge;
    const int positions[] = {last_key(sum_row(0)), last_key(sum_row(2))};
#pragma unroll 1
    for (int index = 0; index < kPairTiles; ++index) {
      TileSums a = normed(index), b = normed(kPairTiles + index);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        rotate(a[i], b[i], layer_.turns[index * kTileEdge + sum_column(i)], positions[i / 2 % 2]);
      store_tile(index, a);
      store_tile(kPairTiles + index, b);
    }
#pragma unroll 1
    for (int first = 2 * kPairTiles; first < kWidthTiles; first += kPanelTiles) {
      TileSums tiles[kPanelTiles];
#pragma unroll
      for (int i = 0; i < kPanelTiles; ++i) tiles[i] = normed(first + i);
#pragma unroll
      for (int i = 0; i < kPanelTiles; ++i) store_tile(first + i, tiles[i]);
    }
  }

  // Features 16 * `index` and on of what is staged.
  __device__ Fragment tile(int index) const { return load_matrices(tile_row(index)); }

  __device__ void prefetch_gates() const {
    const int row = first_row_ + lane_index(), token = row / layer_.group();
    if (work_.is_split || lane_index() >= kTileEdge || token >= work_.span.length) return;
    prefetch_to_l2(x_head(layer_, blockIdx.y, token, layer_.heads + head_of(row)), 2 * kWidth);
  }

  // They replace the queries.
  __device__ void start_staging_gates() const {
    if (!work_.is_split) start_staging(layer_.heads);
  }

  // `tile_sums(index)` gives 16 columns of the sums, in ascending order of `index`.
  template <class Sums>
  __device__ __forceinline__ void write(Sums tile_sums, Floats<2> peaks, Floats<2> totals,
                                        const Splits& splits) const {
    if (work_.is_split) return write_partials(tile_sums, peaks, totals, splits);
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kWidthTiles; first += kPanelTiles) {
      Fragment tiles[kPanelTiles];
#pragma unroll
      for (int i = 0; i < kPanelTiles; ++i) tiles[i] = tile(first + i);
#pragma unroll
      for (int i = 0; i < kPanelTiles; ++i)
        store_tile(first + i, gated(tile_sums(first + i), unpack_bf16(tiles[i]), totals));
    }
    __syncwarp();
    write_staged();
  }

  // Padding becomes zeros, so a block that has nothing else need not stage anything.
  __device__ __forceinline__ void write_staged() const {
    uint16_t* y = layer_.y + head_row(0, 0) * kWidth;
    for_each_row(y, layer_.heads, layer_.tokens, [&](int row, int token, uint16_t* target) {
      store(target, token < work_.span.length ? load<uint4>(at(row, own_feature())) : uint4{});
    });
  }

 private:
  static constexpr int kPanelTiles = kWidthTiles / kPanels;

  __device__ static int own_feature() { return lane_index() * kWidth / kWarp; }

  // sums / total * sigmoid(gate), with one reciprocal for both.
  __device__ static TileSums gated(TileSums sums, const TileSums& gates, Floats<2> totals) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float factor = fmaf(fast_exp2(-kLog2OfE * gates[i]), totals[i / 2 % 2], totals[i / 2 % 2]);
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(factor));
      sums[i] *= factor;
    }
    return sums;
  }

  __device__ int head_of(int row) const {
    return work_.key_head * layer_.group() + row % layer_.group();
  }
  __device__ int64_t head_row(int token, int head) const {
    return (int64_t{blockIdx.y} * layer_.tokens + token) * layer_.heads + head;
  }

  __device__ uint8_t* at(uint32_t row, uint32_t feature) const {
    const uint32_t byte = 2 * feature;
    return memory_ + byte / kSwizzledRowBytes * RowPanels::kPanelBytes + row * kSwizzledRowBytes +
           (byte % kSwizzledRowBytes ^ row % 8 * kChunkBytes);
  }
  __device__ uint8_t* tile_row(int index) const {
    return at(lane_index() % kTileEdge, index * kTileEdge + lane_index() / kTileEdge * 8);
  }

  __device__ void store_tile(int index, const TileSums& values) const {
    const Fragment words = pack_bf16<8>(values.items);
    __syncwarp();  // Other lanes have read what this one replaces.
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(tile_row(index))),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }

  // Of a sequence whose tokens have `heads` heads each, up to token `end`. `body` gets the row, its
  // token, and the address of the lane's own features.
  template <class T, class Body>
  __device__ __forceinline__ void for_each_row(T* sequence, int heads, int end, Body body) const {
    const int group = layer_.group();
    int token = first_row_ / group, left = group - first_row_ % group;
    T* address = sequence + (int64_t{token} * heads + head_of(first_row_)) * kWidth + own_feature();
#pragma unroll 8
    for (int row = 0; row < kTileEdge; ++row, address += kWidth) {
      if (token < end) body(row, token, address);
      if (--left == 0) left = group, ++token, address += (heads - group) * kWidth;
    }
  }

  // `first_head` is where the queries or the gates start in x.
  __device__ __forceinline__ void start_staging(int first_head) const {
    for_each_row(x_head(layer_, blockIdx.y, 0, first_head), layer_.x_columns() / kWidth,
                 work_.span.length, [&](int row, int, const uint16_t* source) {
                   copy_chunk_async(at(row, own_feature()), source);
                 });
    commit_copies();
  }

  template <class Sums>
  __device__ __forceinline__ void write_partials(Sums tile_sums, Floats<2> peaks, Floats<2> totals,
                                                 const Splits& splits) const {
    Partial* partials[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + sum_row(2 * half), token = row / layer_.group();
      if (token >= work_.span.length) continue;
      partials[half] = splits.partials + head_row(token, head_of(row)) * splits.count + blockIdx.z;
      if (sum_column(0) == 0)
        partials[half]->peak = peaks[half], partials[half]->total = totals[half];
    }
#pragma unroll
    for (int index = 0; index < kWidthTiles; ++index) {
      const TileSums sums = tile_sums(index);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        if (Partial* partial = partials[i / 2 % 2])
          store(partial->sums + index * kTileEdge + sum_column(i), Floats<2>{sums[i], sums[i + 1]});
      }
    }
  }

  const Layer& layer_;
  const BlockWork& work_;
  uint8_t* memory_;
  int first_row_;
};

// The running softmax of a warp's rows, of which a lane has two. A row's weights are relative to
// one of its earlier maxima, until one would pass 2^kLag. So the sums seldom need correcting.
template <int kKeys>
class CausalSoftmax {
 public:
  using Scores = float[kKeys / 2];  // Laid out as tiles of sums.

  __device__ CausalSoftmax(const WarpRows& rows, int first_key)
      : key_(first_key),
        last_common_key_(rows.last_key(0)),
        last_keys_{rows.last_key(sum_row(0)), rows.last_key(sum_row(2))} {}

  // Turns the next step's scores into weights. Gives the factor by which each row's sums shrink.
  __device__ __forceinline__ Floats<2> weigh(Scores& scores) {
    if (key_ < 0 || key_ + kKeys - 1 > last_common_key_) mask(scores);
    key_ += kKeys;
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kKeys / 2; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
    Floats<2> shrink;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fmaxf(highest[2 * half], highest[2 * half + 1]);
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2)) * kScale;
      const float before = peaks_[half];
      if (top > before + kLag) peaks_[half] = top;
      shrink[half] = fast_exp2(before - peaks_[half]);
      lane_totals_[half] *= shrink[half];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], kScale, -peaks_[i / 2 % 2]));
      lane_totals_[i / 2 % 2] += scores[i];
    }
    return shrink;
  }

  __device__ static bool any_shrinks(Floats<2> shrink) {
    return __any_sync(kAllLanes, (shrink[0] != 1) | (shrink[1] != 1));
  }

  __device__ Floats<2> peaks() const { return peaks_; }
  __device__ Floats<2> totals() const {
    return {sum_over_lanes<4>(lane_totals_[0]), sum_over_lanes<4>(lane_totals_[1])};
  }

 private:
  static constexpr float kScale = kLog2OfE / 16;  // 16 = sqrt(kWidth)
  static constexpr float kLag = 8;

  __device__ __forceinline__ void mask(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const uint32_t key = key_ + i / 8 * kTileEdge + sum_column(i % 8);  // Huge if negative.
      if (key > static_cast<uint32_t>(last_keys_[i / 2 % 2])) scores[i] = -INFINITY;
    }
  }

  int key_, last_common_key_, last_keys_[2];
  // Finite, since a row may see none of a split's first keys.
  Floats<2> peaks_ = {-FLT_MAX, -FLT_MAX}, lane_totals_ = {};
};

// For a block with no steps, whose first eight warps then write its padding.
__device__ inline void end_idle_block(const Layer& layer, const BlockWork& work,
                                      RowPanels& panels) {
  const int row = threadIdx.x / kWarp * kTileEdge;
  wait_for_previous_kernel();
  if (!work.is_split && row < kTunedBlockRows) WarpRows(layer, work, panels, row).write_staged();
}

// A kernel reads x before it waits. That is safe because `append_to_caches` comes just before it.
template <class Ring, class Kernel>
void launch_blocks_of_rows(Kernel kernel, int threads, int shared_bytes, const Layer& layer,
                           const Splits& splits, const Gpu& gpu, Stream stream) {
  const int blocks = layer.row_blocks(Ring::kCluster * kTunedBlockRows) * Ring::kCluster;
  launch_early(kernel, Grid(dim3(blocks, layer.batch, splits.count), Ring::kCluster), threads,
               shared_bytes, gpu, stream, layer, CacheMaps(layer, Ring::kKeys), splits);
}

}  // namespace thor_trt::gated_attention
