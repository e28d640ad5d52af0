// tiles = round(rope(rms_norm(rows)) - typical key), and each 128 tokens' sums for block selection.
//
// A block takes 128 tokens of Q or of K. The typical key comes from a sample, so one pass is
// enough, except for INT8 keys: they share a scale, and are too many to keep while their maximum is
// found.
#include "device/packing/int8_heads.cuh"
#include "device/packing/norm_rope.cuh"

namespace thor_trt {
namespace {

constexpr int kChannels = NormRope::kChannels;
static_assert(kChannels == kLaneChannels);
constexpr int kSamplesPerPart = kKeySamples / kKeySampleParts;
constexpr int kRegisters = 96;  // Two blocks of 40 heads then fit a multiprocessor.

__device__ float* sample_part(const PackQueriesAndKeys& args, int part) {
  return args.key_samples + (blockIdx.y * kKeySampleParts + part) * args.layout.heads * kHeadWidth +
         NormRope::channel();
}

__global__ __launch_bounds__(NormRope::kMaxThreads) void sample_keys_kernel(
    const PackQueriesAndKeys args) {
  const NormRope rows(args.layout.heads, args.key.gain, args.epsilon, args.rope);
  const int tokens = args.key.rows.tokens, samples = min(tokens, kKeySamples);
  const int first = blockIdx.x * kSamplesPerPart;
  const float weight = 1.0f / samples;
  NormRope::Values mean{};
  rows.stream(
      args.key.rows, blockIdx.y, min(kSamplesPerPart, samples - first),
      [&](int i) { return (first + i) * tokens / samples; },
      [&](int, const NormRope::Values& x) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) mean[c] = fmaf(x[c], weight, mean[c]);
      });
  if (rows.active()) store(sample_part(args, blockIdx.x), mean);
}

// A thread's 16 channels of its block's tokens.
class TokenBlock {
 public:
  __device__ TokenBlock(const PackQueriesAndKeys& args, const PackQueriesAndKeys::Side& side,
                        int block)
      : args_(args),
        side_(side),
        rows_(args.layout.heads, side.gain, args.epsilon, args.rope),
        block_(block),
        count_(max(0, min(kKeyBlock, side.rows.tokens - block * kKeyBlock))) {}

  __device__ void subtract_typical_key() {
    if (!rows_.active()) return;
#pragma unroll 2
    for (int i = 0; i < kKeySampleParts; ++i) {
      const auto mean = load<LaneChannels>(sample_part(args_, i));
#pragma unroll
      for (int c = 0; c < kChannels; ++c) typical_[c] += mean[c];
    }
  }

  __device__ __forceinline__ void pack_bf16_tokens() const {
    const auto write = [&](int i, const LaneChannels& x) {
      store_chunk<Format::kBf16>(i, 2 * part(), pack_bf16<8>(x.items));
      store_chunk<Format::kBf16>(i, 2 * part() + 1, pack_bf16<8>(x.items + 8));
    };
    stream_and_sum(write);
    for (int i = count_; i < kKeyBlock; ++i) write(i, {});
  }

  template <Format kRows>
  __device__ __forceinline__ void pack_int8_queries() const {
    float* scales = side_.tiles.scales + head() * side_.tiles.padded_tokens + block_ * kKeyBlock;
    const auto write = [&](int i, const Int8Rounding& rounding, const LaneChannels& x) {
      store_chunk<Format::kE4m3>(i, part(), rounding.pack(x));
      if (rows_.active() && part() == 0) scales[i] = rounding.scale();
    };
    stream_and_sum<kRows>([&](int i, LaneChannels& x) {
      mix_channels(x);
      write(i, Int8Rounding(largest_in_head(largest_magnitude<kChannels>(x.items))), x);
    });
    for (int i = count_; i < kKeyBlock; ++i) write(i, Int8Rounding(0), {});
  }

  __device__ __forceinline__ void pack_int8_keys() const {
    float largest = 0;
    stream_and_sum([&](int, LaneChannels& x) {
      mix_channels(x);
      largest = max_or_nan(largest, largest_magnitude<kChannels>(x.items));
    });
    const Int8Rounding rounding(largest_in_head(largest));
    if (rows_.active() && part() == 0)
      side_.tiles.scales[head() * blocks() + block_] = rounding.scale();
    __syncthreads();  // The second pass takes the same shared memory.
    stream([&](int i, LaneChannels& x) {
      mix_channels(x);
      store_chunk<Format::kE4m3>(i, part(), rounding.pack(x));
    });
    for (int i = count_; i < kKeyBlock; ++i) store_chunk<Format::kE4m3>(i, part(), {});
  }

 private:
  __device__ static int part() { return threadIdx.x % kLanesPerHead; }
  __device__ int blocks() const { return side_.tiles.padded_tokens / kKeyBlock; }
  // Counted through the batch.
  __device__ int64_t head() const {
    return blockIdx.y * args_.layout.heads + threadIdx.x / kLanesPerHead;
  }

  template <Format kFormat>
  __device__ void store_chunk(int token, int chunk, const Words<4>& words) const {
    uint8_t* tiles = Tiles<kFormat>::at(side_.tiles, head(), block_ * kKeyBlock);
    if (rows_.active()) store(tiles + Tiles<kFormat>::token_offset(token, chunk), words);
  }

  template <Format kRows = Format::kBf16, class Consume>
  __device__ __forceinline__ void stream(Consume consume) const {
    rows_.stream<kRows>(
        side_.rows, blockIdx.y, count_, [&](int i) { return block_ * kKeyBlock + i; },
        [&](int i, LaneChannels& x) {
#pragma unroll
          for (int c = 0; c < kChannels; ++c) x[c] -= typical_[c];
          consume(i, x);
        },
        args_.query_row_scales);
  }

  template <Format kRows = Format::kBf16, class Consume>
  __device__ __forceinline__ void stream_and_sum(Consume consume) const {
    LaneChannels sums{};
    stream<kRows>([&](int i, LaneChannels& x) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums[c] += x[c];
      consume(i, x);
    });
    if (!side_.sums || !rows_.active()) return;
#pragma unroll
    for (int c = 0; c < kChannels; c += 4) {
      const int64_t quad = (head() * kHeadWidth + part() * kChannels + c) / 4;
      store(side_.sums + (quad * blocks() + block_) * 4,
            float4{sums[c], sums[c + 1], sums[c + 2], sums[c + 3]});
    }
  }

  const PackQueriesAndKeys& args_;
  const PackQueriesAndKeys::Side& side_;
  NormRope rows_;
  int block_, count_;
  LaneChannels typical_{};
};

template <Format kFormat, Format kQueryRows = Format::kBf16>
__global__ __maxnreg__(kRegisters) void pack_queries_and_keys_kernel(
    const __grid_constant__ PackQueriesAndKeys args) {
  if (const int key_blocks = args.key.tiles.padded_tokens / kKeyBlock; blockIdx.x < key_blocks) {
    TokenBlock keys(args, args.key, blockIdx.x);
    keys.subtract_typical_key();
    kFormat == Format::kBf16 ? keys.pack_bf16_tokens() : keys.pack_int8_keys();
  } else {
    const TokenBlock queries(args, args.query, blockIdx.x - key_blocks);
    kFormat == Format::kBf16 ? queries.pack_bf16_tokens() : queries.pack_int8_queries<kQueryRows>();
  }
}

}  // namespace

void pack_queries_and_keys(const PackQueriesAndKeys& args, Stream stream) {
  const int threads = NormRope::threads(args.layout.heads);
  const int shared_bytes = NormRope::shared_bytes(args.layout.heads);
  launch_kernel(sample_keys_kernel, dim3(kKeySampleParts, args.layout.batch), threads, shared_bytes,
                stream, args);
  auto kernel = pack_queries_and_keys_kernel<Format::kBf16>;
  if (args.layout.format == Format::kE4m3) {
    kernel = args.query_row_scales ? pack_queries_and_keys_kernel<Format::kE4m3, Format::kE4m3>
                                   : pack_queries_and_keys_kernel<Format::kE4m3>;
  }
  const int blocks = (args.query.tiles.padded_tokens + args.key.tiles.padded_tokens) / kKeyBlock;
  launch_kernel(kernel, dim3(blocks, args.layout.batch), threads, shared_bytes, stream, args);
}

}  // namespace thor_trt
