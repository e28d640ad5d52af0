// A warpgroup's product of 128 stored weight rows, in any format, with up to 64 BF16 tokens.
//
// The rows are two halves of 64. Of each, the lanes of quad r widen rows r and r + 32, whose
// swizzled block scales are adjacent. The tokens' depth is crossed, as grouped_sm90.cu says.
#pragma once

#include <tuple>

#include "device/base/tensor_copy.cuh"
#include "device/base/wgmma_extended.cuh"
#include "device/gemv/weight_strip.cuh"
#include "ops/fused_moe/fused_moe.h"

namespace thor_trt::fused_moe {

constexpr int kPanels = 4, kPanelRows = kScaleTileRows, kHalfRows = wgmma::kRows;
constexpr int kGroups = kTileTokens / kGroupRows;
constexpr int kStageRowBytes = 64;  // Of each weight row.

constexpr int stage_depth(Format format) { return 8 * kStageRowBytes / element_bits(format); }

constexpr int kMostDepth = stage_depth(Format::kNvfp4), kStageChunks = kMostDepth / kChunkValues;
constexpr int kScaleTileDepth = kScaleTileColumns * kNvfp4Block;

struct Stage {
  static constexpr int kSwizzleChunks = 8;

  uint8_t weights[kPanels][kPanelRows][kStageRowBytes];  // Swizzled.
  uint32_t scales[kPanels][kMostDepth / kScaleTileDepth][kStripGap][kPanelRows / kStripGap];
  // A group is either as `chunk_place` says, or transposed: a chunk for each value of the depth.
  Words<4> tokens[kGroups][kMostDepth];

  static constexpr uint32_t chunk_place(uint32_t row, uint32_t chunk) {
    const uint32_t line = chunk / kSwizzleChunks * kGroupRows + row;
    return line * kSwizzleChunks + (chunk % kSwizzleChunks ^ row);
  }
};

// Calls `body(format, groups)` with constants. Wider formats wait for memory, and need fewer sizes.
template <class Body>
__device__ __forceinline__ void with_constants(Format format, int tokens, Body body) {
  with_format(format, [&](auto tag) {
    const auto run = [&](auto groups) {
      return tokens <= groups * kGroupRows && (body(tag, groups), true);
    };
    if (run(std::integral_constant<int, 2>{})) return;
    if constexpr (decltype(tag)::value == Format::kNvfp4) {
      if (run(std::integral_constant<int, 4>{}) || run(std::integral_constant<int, 5>{})) return;
    }
    if constexpr (decltype(tag)::value != Format::kBf16) {
      if (run(std::integral_constant<int, 6>{})) return;
    }
    body(tag, std::integral_constant<int, kGroups>{});
  });
}

// The halves are counted through all of a stage's panels. The second is `kHalfStep` after the
// first.
template <Format kFormat, int kUsed, bool kTransposed, int kHalfStep>
class PanelProduct {
 public:
  __device__ PanelProduct(uint32_t thread, uint32_t first_half) {
    const uint32_t lane = thread % kWarp, lane_row = thread % kWarpgroup / 4;
    // NVFP4's codes come through ldmatrix, to which a lane gives the address of another's row.
    const uint32_t row =
        kScaled ? lane_row / 8 * 8 + lane % 8 + lane / 8 % 2 * kStripGap : lane_row;
    const int half = first_half + (kScaled ? lane / 16 * kHalfStep : 0);
    const int byte = kScaled ? 0 : lane % 4 * kLaneBytes;
    weight_offset_ = (half * kHalfRows + row) * kStageRowBytes + (byte ^ row / 2 % 4 * kChunkBytes);
    scale_offset_ =
        first_half / 2 * sizeof(Stage::scales[0]) + lane_row * kChunkBytes + first_half % 2 * 8;
    scale_selectors_ = 0xa280 + lane % 4 / 2 * 0x1111;
    // Otherwise the compiler works them out again for every stage.
    asm volatile("" : "+r"(weight_offset_), "+r"(scale_offset_), "+r"(scale_selectors_));
  }

  // Afterwards this warp has left the stage.
  __device__ __forceinline__ void multiply(const Stage& stage) {
    const uint64_t tokens = describe(stage);
    if constexpr (kScaled) load_run(stage, 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {  // One is widened while the other is multiplied.
        const Words<4> near = widen_row(stage, run, 2 * half),
                       far = widen_row(stage, run, 2 * half + 1);
        if (kScaled && half && run + 1 < kRuns) load_run(stage, run + 1);
        cute::warpgroup_arrive();
#pragma unroll
        for (int word = 0; word < 4; word += 2) {
          const int chunk = 4 * run + word;
          const int place = kTransposed ? chunk * kChunkValues : Stage::chunk_place(0, chunk);
          wgmma::multiply<Mma>(sums_[half], true, near[word], far[word], near[word + 1],
                               far[word + 1], wgmma::advance(tokens, place * kChunkBytes));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
      }
    }
    cute::warpgroup_wait<0>();
    wgmma::pin(sums_[0]), wgmma::pin(sums_[1]);
    __syncwarp();
  }

  // For token 8 * `group` + lane % 4 * 2 + `odd`.
  __device__ float sum(int half, int far, int group, int odd) const {
    return sums_[half][4 * group + 2 * far + odd];
  }

 private:
  static constexpr bool kScaled = kFormat == Format::kNvfp4;
  static constexpr int kRuns = stage_depth(kFormat) / 32;
  static constexpr int kLaneBytes = element_bits(kFormat);  // Of a row, in each run.

  static constexpr auto kMajor = kTransposed ? wgmma::gmma::Major::MN : wgmma::kK;
  using Mma = std::tuple_element_t<
      kUsed - 1, std::tuple<void, wgmma::gmma::MMA_64x16x16_F32BF16BF16_RS<wgmma::kK, kMajor>, void,
                            wgmma::gmma::MMA_64x32x16_F32BF16BF16_RS<wgmma::kK, kMajor>,
                            wgmma::gmma::MMA_64x40x16_F32BF16BF16_RS<wgmma::kK, kMajor>,
                            wgmma::gmma::MMA_64x48x16_F32BF16BF16_RS<wgmma::kK, kMajor>, void,
                            wgmma::gmma::MMA_64x64x16_F32BF16BF16_RS<wgmma::kK, kMajor>>>;

  __device__ static uint64_t describe(const Stage& stage) {
    constexpr uint32_t kGroupBytes = sizeof(stage.tokens[0]);
    if constexpr (!kTransposed) return wgmma::describe<128>(stage.tokens, kGroupBytes);
    const uint32_t low = wgmma::describe_chunks(stage.tokens, kChunkValues * kChunkBytes);
    return uint64_t{kGroupBytes / kChunkBytes} << 32 | low;
  }

  __device__ const uint8_t* weights(const Stage& stage, int run) const {
    return stage.weights[0][0] + (weight_offset_ ^ 4 * run * kLaneBytes);
  }

  // As `e4m3_pair_to_bf16`, for any two bytes.
  __device__ static uint32_t e4m3_bytes_to_bf16(uint32_t low, uint32_t high, uint32_t selectors) {
    const uint32_t bits = permute_bytes(low, high, selectors) << 4 & 0x87f087f0;
    return bit_cast<uint32_t>(times(bits, __float2bfloat162_rn(0x1p120f)));
  }

  __device__ __forceinline__ void load_run(const Stage& stage, int run) {
    codes_ = load_matrices(weights(stage, run));
    if (run % 2) return;
    const auto* first = reinterpret_cast<const uint8_t*>(stage.scales[0][run / 2]) + scale_offset_;
    if constexpr (kHalfStep == 1) {
      scales_ = load<Words<4>>(first);
    } else {
      const auto gate = load<Words<2>>(first), up = load<Words<2>>(first + sizeof(stage.scales[0]));
      scales_ = {gate[0], gate[1], up[0], up[1]};
    }
#pragma unroll
    for (uint32_t& word : scales_.items) {
      word = bit_cast<uint32_t>(times(e4m3_bytes_to_bf16(word, 0, scale_selectors_),
                                      __float2bfloat162_rn(0x1p126f / kNvfp4Unit)));
    }
  }

  // Eight values, crossed, of the lane's row `i`, which is 2 * half + far.
  __device__ __forceinline__ Words<4> widen_row(const Stage& stage, int run, int i) const {
    if constexpr (kScaled) {
      const auto both = bit_cast<__nv_bfloat162>(scales_[i]);
      return crossed_e2m1_times(codes_[i],
                                run % 2 ? __high2bfloat162(both) : __low2bfloat162(both));
    } else {
      const int row = i / 2 * kHalfStep * kHalfRows + i % 2 * kStripGap;
      const auto data = load<Words<kLaneBytes / 4>>(weights(stage, run) + row * kStageRowBytes);
      if constexpr (kFormat == Format::kBf16) {
        return crossed(data);
      } else {
        const auto pair = [&](int p) {
          return e4m3_bytes_to_bf16(data[0], data[1], 0xc480 + p * 0x1111);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }

  uint32_t weight_offset_, scale_offset_, scale_selectors_;
  Words<4> codes_, scales_;  // Of each row: a run's codes, and the BF16 scales of two runs.
  float sums_[2][4 * kUsed] = {};
};

}  // namespace thor_trt::fused_moe
