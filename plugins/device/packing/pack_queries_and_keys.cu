// tiles = round(rope(rms_norm(rows)) - typical key), and each 128 tokens' sums for block selection.
//
// The norm bounds every value, so the E4M3 scales follow from the gains; the typical key comes from
// a sample. That leaves one pass over Q and K, in which a block takes 128 tokens of one of them.
#include "device/attention/attention_tiles.cuh"
#include "device/packing/norm_rope.cuh"

namespace thor_trt {
namespace {

constexpr int kChannels = NormRope::kChannels;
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

template <Format kFormat, Format kQueryRows = Format::kBf16>
__global__ __maxnreg__(kRegisters) void pack_queries_and_keys_kernel(
    const __grid_constant__ PackQueriesAndKeys args) {
  using Layout = Tiles<kFormat>;
  const int key_blocks = args.key.tiles.padded_tokens / kKeyBlock;
  const bool is_key = blockIdx.x < key_blocks;
  const PackQueriesAndKeys::Side& side = is_key ? args.key : args.query;
  const int block = blockIdx.x - (is_key ? 0 : key_blocks), first = block * kKeyBlock;
  const int head = threadIdx.x / NormRope::kThreadsPerHead,
            part = threadIdx.x % NormRope::kThreadsPerHead;
  const int batch_head = blockIdx.y * args.layout.heads + head;
  const NormRope rows(args.layout.heads, side.gain, args.epsilon, args.rope);

  // Smoothing can double a key.
  const float bound = rows.head_bound() * (is_key ? 2 : 1);
  const float scale = e4m3_scale(bound), factor = 1 / scale;
  if (rows.active() && block == 0 && part == 0) side.tiles.scales[batch_head] = scale;

  NormRope::Values typical{}, sums{};
  if (is_key && rows.active()) {
    for (int i = 0; i < kKeySampleParts; ++i) {
      const auto mean = load<NormRope::Values>(sample_part(args, i));
#pragma unroll
      for (int c = 0; c < kChannels; ++c) typical[c] += mean[c];
    }
  }

  uint8_t* tiles = Layout::at(side.tiles, batch_head, first);
  const auto write = [&](int token, const NormRope::Values& x) {
    if (!rows.active()) return;
    if constexpr (kFormat == Format::kE4m3) {
      store(tiles + Layout::token_offset(token, part), pack_e4m3<kChannels>(x.items, factor));
    } else {
      store(tiles + Layout::token_offset(token, 2 * part), pack_bf16<8>(x.items));
      store(tiles + Layout::token_offset(token, 2 * part + 1), pack_bf16<8>(x.items + 8));
    }
  };
  const int count = max(0, min(kKeyBlock, side.rows.tokens - first));
  const auto token_at = [&](int i) { return first + i; };
  const auto consume = [&](int i, NormRope::Values& x) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] += x[c] -= typical[c];
    write(i, x);
  };
  if (kQueryRows == Format::kBf16 || is_key) {
    rows.stream(side.rows, blockIdx.y, count, token_at, consume);
  } else {
    rows.stream<kQueryRows>(side.rows, blockIdx.y, count, token_at, consume, args.query_row_scales);
  }
  for (int token = count; token < kKeyBlock; ++token) write(token, {});

  if (!side.sums || !rows.active()) return;
  const int blocks = side.tiles.padded_tokens / kKeyBlock;
#pragma unroll
  for (int c = 0; c < kChannels; c += 4) {
    const int64_t quad = (int64_t{batch_head} * kHeadWidth + part * kChannels + c) / 4;
    store(side.sums + (quad * blocks + block) * 4,
          float4{sums[c], sums[c + 1], sums[c + 2], sums[c + 3]});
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
