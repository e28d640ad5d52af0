// tiles = round(rope(rms_norm(rows)) - typical key), and each 128 tokens' sums for block selection.
//
// A block takes 128 tokens of Q or of K, or a slice of them. The typical key comes from a sample,
// so one pass is enough.
#include <algorithm>

#include "device/packing/pack_int8_keys.cuh"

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

__device__ LaneChannels typical_key(const PackQueriesAndKeys& args) {
  LaneChannels typical{};
  if (NormRope::channel() >= args.layout.heads * kHeadWidth) return typical;
#pragma unroll 2
  for (int i = 0; i < kKeySampleParts; ++i) {
    const auto mean = load<LaneChannels>(sample_part(args, i));
#pragma unroll
    for (int c = 0; c < kChannels; ++c) typical[c] += mean[c];
  }
  return typical;
}

// A thread's 16 channels of its block's tokens.
class TokenBlock {
 public:
  __device__ TokenBlock(const PackQueriesAndKeys& args, const PackQueriesAndKeys::Side& side,
                        int slice)
      : args_(args),
        side_(side),
        rows_(args.layout.heads, side.gain, args.epsilon, args.rope),
        slice_(slice),
        first_(slice * size()),
        count_(max(0, min(size(), side.rows.tokens - first_))) {}

  __device__ __forceinline__ void pack_bf16_tokens(const LaneChannels& typical = {}) const {
    const auto write = [&](int i, const LaneChannels& x) {
      store_chunk<Format::kBf16>(i, 2 * part(), pack_bf16<8>(x.items));
      store_chunk<Format::kBf16>(i, 2 * part() + 1, pack_bf16<8>(x.items + 8));
    };
    LaneChannels sums{};
    rows_.stream(side_.rows, blockIdx.y, count_, Tokens{first_}, [&](int i, LaneChannels& x) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums[c] += x[c] -= typical[c];
      write(i, x);
    });
    for (int i = count_; i < size(); ++i) write(i, {});
    write_sums(sums);
  }

  // A query has its own scale, so its codes do not depend on the norm's factor.
  template <Format kRows>
  __device__ __forceinline__ void pack_int8_queries() const {
    float* scales = side_.tiles.scales + head() * side_.tiles.padded_tokens + first_;
    const auto write_scale = [&](int i, float bound) {
      if (rows_.active() && part() == 0) scales[i] = Int8Rounding(bound).scale();
    };
    LaneChannels sums{};
    const auto write = [&](int i, LaneChannels& x, auto norm_factor) {
      mix_channels(x);
      const float largest = largest_in_head(largest_magnitude<kChannels>(x.items));
      store_chunk<Format::kE4m3>(i, part(), Int8Rounding(largest).pack(x));
      const float factor = norm_factor();
      write_scale(i, largest * factor);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums[c] = fmaf(x[c], factor, sums[c]);
    };
    rows_.stream_before_norm<kRows>(side_.rows, blockIdx.y, count_, Tokens{first_}, write,
                                    args_.query_row_scales);
    for (int i = count_; i < size(); ++i)
      store_chunk<Format::kE4m3>(i, part(), {}), write_scale(i, 0);
    if constexpr (kRows != Format::kE4m3) write_sums(sums);  // Cross-attention chooses no blocks.
  }

 private:
  struct Tokens {
    int first;
    __device__ int operator()(int i) const { return first + i; }
  };

  __device__ static int part() { return threadIdx.x % kLanesPerHead; }
  __device__ int size() const { return kKeyBlock / args_.slices; }
  __device__ int slices() const { return side_.tiles.padded_tokens / kKeyBlock * args_.slices; }
  // Counted through the batch.
  __device__ int64_t head() const {
    return blockIdx.y * args_.layout.heads + threadIdx.x / kLanesPerHead;
  }

  template <Format kFormat>
  __device__ void store_chunk(int token, int chunk, const Words<4>& words) const {
    uint8_t* tiles = Tiles<kFormat>::at(side_.tiles, head(), first_ / kKeyBlock * kKeyBlock);
    if (rows_.active())
      store(tiles + Tiles<kFormat>::token_offset(first_ % kKeyBlock + token, chunk), words);
  }

  __device__ void write_sums(const LaneChannels& sums) const {
    if (!side_.sums || !rows_.active()) return;
#pragma unroll
    for (int c = 0; c < kChannels; c += 4) {
      const int64_t quad = (head() * kHeadWidth + part() * kChannels + c) / 4;
      store(side_.sums + (quad * slices() + slice_) * 4,
            float4{sums[c], sums[c + 1], sums[c + 2], sums[c + 3]});
    }
  }

  const PackQueriesAndKeys& args_;
  const PackQueriesAndKeys::Side& side_;
  NormRope rows_;
  int slice_, first_, count_;
};

template <Format kFormat, Format kQueryRows = Format::kBf16>
__global__ __maxnreg__(kRegisters) void pack_queries_and_keys_kernel(
    const __grid_constant__ PackQueriesAndKeys args) {
  const int key_slices = args.key.tiles.padded_tokens / kKeyBlock * args.slices;
  const int slice = blockIdx.x;
  if (slice < key_slices) {
    if constexpr (kFormat == Format::kBf16) {
      TokenBlock(args, args.key, slice).pack_bf16_tokens(typical_key(args));
    } else {
      Int8KeyBlock(args, slice).pack(typical_key(args));
    }
  } else {
    const TokenBlock queries(args, args.query, slice - key_slices);
    kFormat == Format::kBf16 ? queries.pack_bf16_tokens() : queries.pack_int8_queries<kQueryRows>();
  }
}

}  // namespace

void pack_queries_and_keys(const PackQueriesAndKeys& args, Stream stream) {
  const int threads = NormRope::threads(args.layout.heads);
  int shared_bytes = NormRope::shared_bytes(args.layout.heads);
  launch_kernel(sample_keys_kernel, dim3(kKeySampleParts, args.layout.batch), threads, shared_bytes,
                stream, args);
  auto kernel = pack_queries_and_keys_kernel<Format::kBf16>;
  if (args.layout.format == Format::kE4m3) {
    shared_bytes = std::max(shared_bytes, Int8KeyBlock::shared_bytes(args.layout.heads));
    kernel = args.query_row_scales ? pack_queries_and_keys_kernel<Format::kE4m3, Format::kE4m3>
                                   : pack_queries_and_keys_kernel<Format::kE4m3>;
  }
  const int blocks = (args.query.tiles.padded_tokens + args.key.tiles.padded_tokens) / kKeyBlock;
  launch_kernel(kernel, dim3(blocks * args.slices, args.layout.batch), threads, shared_bytes,
                stream, args);
}

}  // namespace thor_trt
