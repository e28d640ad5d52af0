// Which keys a block of queries visits, and where its results go. This is all that the attention
// cores need to know about a mode: `kVsa` for VSA's tiles, or else runs of consecutive tokens.
#pragma once

#include "device/attention/softmax.cuh"

namespace thor_trt {

// The two neighbouring tiles of K and V that one step of the softmax takes. For VSA see
// key_runs.cuh.
struct KeyStep {
  uint32_t first_tile;  // Counted through the heads.
  ValidKeys valid;
  float value_scale;
  bool last;  // Of its query block.

  __device__ BlockOfKeys<const TileScales*> keys(const HeadTiles& k) const {
    return {reinterpret_cast<const TileScales*>(k.scales) + 2 * first_tile, valid};
  }
  template <Format kFormat>
  __device__ StepKeys<false> copy_keys(const HeadTiles& k) const {
    return {kFormat == Format::kE4m3 ? load<BlockScales>(keys(k).scales) : BlockScales{}, valid};
  }
  __device__ uint32_t run(int index) const { return first_tile * kRunsPerTile + index; }
};

template <bool kVsa>
class Schedule {
 public:
  static constexpr int kQueries = kVsa ? kTileTokens : kQuerySpan;  // In a span.

  constexpr explicit Schedule(const Attention& attention) : a_(attention) {}

  constexpr int spans() const { return ceil_div(a_.queries, kQueries); }
  constexpr int key_blocks() const { return ceil_div(a_.keys, kVsa ? kTileTokens : kKeyBlock); }
  constexpr int batch_heads() const { return a_.layout.batch * a_.layout.heads; }
  __device__ int kept() const { return kept_count(a_.choice, key_blocks()); }

  // Whether all of a span's queries visit the same keys. Otherwise each half has its own.
  __device__ bool shares_keys(int kept) const {
    return block_queries() == kQueries || kept == key_blocks();
  }

  // Of a thread's two rows, among the warp's 16 queries from `first_query` on.
  template <Format kFormat>
  __device__ Floats<2> query_scales(int head, int first_query) const {
    if (kFormat == Format::kBf16) return {1, 1};
    const float* scales =
        a_.q.scales + int64_t{head} * a_.q.padded_tokens + first_query + threadIdx.x % kWarp / 4;
    return {scales[0], scales[8]};
  }

  // A span's second half may be all padding, and then follows the first.
  __device__ int chosen_block(int head, int query, int index) const {
    const int count = key_blocks(), rows = (a_.queries - 1) / block_queries() + 1;
    const int row = min(query / block_queries(), rows - 1);
    if (a_.choice.blocks) index = a_.choice.blocks[(int64_t{head} * rows + row) * count + index];
    return max(0, min(index, count - 1));
  }

  __device__ KeyStep step(int head, int query, int kept, int index) const {
    static_assert(!kVsa);
    const int block = chosen_block(head, query, index);
    const int left = min(a_.keys - block * kKeyBlock, kKeyBlock);
    return {uint32_t(head) * (a_.k.padded_tokens / kTileTokens) + 2 * block,
            ValidKeys(min(left, kTileTokens), max(left - kTileTokens, 0)),
            a_.layout.format == Format::kE4m3 ? a_.v.scales[head * key_blocks() + block] : 1,
            index + 1 >= kept};
  }

  // Writes sums * factors for the warp's 16 queries from `first_query` on.
  __device__ void write(const Outputs& sums, Floats<2> factors, int batch_head,
                        int first_query) const {
    const int heads = a_.layout.heads, lane = threadIdx.x % kWarp;
    const int64_t batch = batch_head / heads;
    const int head = batch_head % heads, tile = first_query / kTileTokens;
    const auto offset = [&](int64_t row) { return 2 * (row * kHeadWidth + lane % 4 * 8); };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = first_query + lane / 4 + 8 * row;
      const int token = kVsa ? a_.grid.token(a_.grid.tile(tile), query % kTileTokens) : query;
      const int tokens = kVsa ? a_.grid.tokens() : a_.queries;
      if (token < 0 || token >= tokens) continue;
      Words<4> gates[kRuns] = {}, coarse[kRuns] = {};
      if (kVsa && a_.gate) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          gates[run] = load<Words<4>>(a_.gate + offset(int64_t{batch_head} * a_.queries + query) +
                                      kRunBytes * run);
          coarse[run] = load<Words<4>>(a_.coarse + offset((batch * spans() + tile) * heads + head) +
                                       kRunBytes * run);
        }
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Floats<8> y = channels(sums, factors, row, run);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (kVsa) y[i] = fmaf(unpack_bf16(gates[run])[i], unpack_bf16(coarse[run])[i], y[i]);
        }
        store(a_.out + offset((batch * tokens + token) * heads + head) + kRunBytes * run,
              pack_bf16<8>(y.items));
      }
    }
  }

  // The same values in NVFP4. Four lanes hold a head's row, and two of them each block.
  template <Fp4Rounding kRounding>
  __device__ void write_nvfp4(const Outputs& sums, Floats<2> factors, int batch_head,
                              int first_query) const {
    const Nvfp4Result& result = a_.nvfp4;
    const Matrix& out = result.matrix;
    const int heads = a_.layout.heads, head = batch_head % heads, lane = threadIdx.x % kWarp;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Floats<8> y[kRuns];
      float largest[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        y[run] = unpack_bf16(pack_bf16<8>(channels(sums, factors, row, run).items));
        largest[run] = max_across(1, largest_magnitude<8>(y[run].items));
      }
      const float of_head = max_across(2, largest_magnitude<kRuns>(largest));
      const float scale = result.bound ? scale_for<Format::kNvfp4>(*result.bound)
                                       : power_of_two_above(scale_for<Format::kNvfp4>(of_head));
      const int query = first_query + lane / 4 + 8 * row;
      if (query >= a_.queries) continue;
      const int token = batch_head / heads * a_.queries + query;
      if (lane % 4 == 0) result.head_scales[head * out.rows + token] = scale;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int column = head * kHeadWidth + run * kRunChannels + lane % 4 * 8;
        const Nvfp4Block block(largest[run], reciprocal(scale));
        store(out.data + token * out.row_bytes() + column / 2,
              block.pack<8, kRounding>(y[run].items));
        if (lane % 2 == 0) block_scale(out, token, column) = block.scale();
      }
    }
  }

 private:
  __device__ int block_queries() const { return kVsa ? kTileTokens : a_.choice.queries; }

  // Of a thread's channels: see channel_slot.
  static constexpr int kRuns = 4, kRunChannels = kHeadWidth / kRuns, kRunBytes = 2 * kRunChannels;

  __device__ static Floats<8> channels(const Outputs& sums, Floats<2> factors, int row, int run) {
    Floats<8> y;
#pragma unroll
    for (int i = 0; i < 8; ++i) y[i] = sums[16 * run + i / 2 * 4 + 2 * row + i % 2] * factors[row];
    return y;
  }

  __device__ static float max_across(int lane_mask, float value) {
    return max_or_nan(value, __shfl_xor_sync(kAllLanes, value, lane_mask));
  }

  // Infinity for a NaN.
  __device__ static float power_of_two_above(float x) {
    constexpr uint32_t kExponentBits = 0x7f800000;
    return 2 * __uint_as_float(__float_as_uint(x) & kExponentBits);
  }

  const Attention& a_;
};

// Calls `body(format, vsa)` with both as compile-time constants.
template <class Body>
void for_mode(const Attention& attention, Body body) {
  const auto with = [&](auto format) {
    attention.grid.frames ? body(format, std::true_type{}) : body(format, std::false_type{});
  };
  attention.layout.format == Format::kE4m3 ? with(std::integral_constant<Format, Format::kE4m3>{})
                                           : with(std::integral_constant<Format, Format::kBf16>{});
}

}  // namespace thor_trt
