// Carries the state through the chunks; advance.cuh has the formulas.
//
// The state's columns are independent. A warp keeps 16 of them in FP32 registers from the first
// chunk to the last, so nothing passes between warps. A block has two, four or eight such warps, by
// how many SMs there are for each head, and its last four warps fetch the chunks ahead.
#include <algorithm>

#include "ops/gated_delta_net/advance.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kThreads = kWidthTiles * kWarp, kFetchers = 4 * kWarp;
constexpr int kMostStages = 3;
constexpr int kWindowRows = kHistory + kChunkTokens;

template <int kWarps>
struct Stage {
  static constexpr int kValueRowBytes = kWarps * kTileRowBytes + kChunkBytes;

  SharedChunk chunk;
  uint8_t window[kWindowRows][kValueRowBytes];  // The block's columns of v, as they are in `x`.
};

__device__ void fetch_chunk(SharedChunk& chunk, const KeyChunk& keys, const Mixing& mixing) {
  constexpr int kRowLanes = 2 * kWidth / kChunkBytes;
  const int fetcher = threadIdx.x % kFetchers;
  const auto* qk = reinterpret_cast<const uint8_t*>(&keys) + fetcher * kChunkBytes;
  uint8_t* target = &chunk.qk[fetcher / kRowLanes][fetcher % kRowLanes * kChunkBytes];
#pragma unroll
  for (int row = 0; row < 2 * kChunkTokens; row += kFetchers / kRowLanes) {
    copy_chunk_async(target + row * kRowBytes, qk + row * 2 * kWidth);
  }
#pragma unroll
  for (int first = 0; first < sizeof(Mixing); first += kFetchers * kChunkBytes) {
    const int byte = first + fetcher * kChunkBytes;
    if (byte >= sizeof(Mixing)) break;
    copy_chunk_async(reinterpret_cast<uint8_t*>(&chunk.mixing) + byte,
                     reinterpret_cast<const uint8_t*>(&mixing) + byte);
  }
}

// `x` and `history` point at the block's first channel. Padding, and a null history, become zeros.
template <int kWarps>
__device__ void fetch_window(Stage<kWarps>& stage, const Layer& layer, const uint16_t* x,
                             const uint16_t* history, int first_token, int length) {
  constexpr int kRowLanes = kWarps * kTileRowBytes / kChunkBytes;
  const int fetcher = threadIdx.x % kFetchers, byte = fetcher % kRowLanes * kChunkBytes;
#pragma unroll
  for (int first = 0; first < kWindowRows; first += kFetchers / kRowLanes) {
    const int row = first + fetcher / kRowLanes, token = first_token + row - kHistory;
    if (row >= kWindowRows) break;
    const uint16_t* source = x + min(token, length - 1) * layer.x_columns;
    bool valid = token < length;
    if (first == 0 && token < 0) {
      valid = history;
      source = valid ? history + row * layer.conv_width() : x;
    }
    copy_chunk_async(&stage.window[row][byte], source + byte / 2, valid);
  }
}

// Where sum `e` of tile `j` lies in the state, from the lane's first sum.
constexpr int state_offset(int j, int e) {
  return (j * kTileEdge + e % 2 + e / 4 * 8) * kWidth + e / 2 % 2 * 8;
}

template <int kWarps>
__global__ void __launch_bounds__(kThreads, 1)
    scan_chunks_kernel(const Layer layer, const Chunks chunks, const int stage_count) {
  auto* const stages = dynamic_shared<Stage<kWarps>>();
  const int warp = threadIdx.x / kWarp, head = blockIdx.y;
  const bool computes = warp < kWarps, fetches = threadIdx.x >= kThreads - kFetchers;
  const int block_column = blockIdx.x * kWarps * kTileEdge, warp_column = warp % kWarps * kTileEdge;
  const int channel = (2 * layer.key_heads + head) * kWidth + block_column;
  const int64_t sequence = blockIdx.z, head_row = sequence * layer.value_heads + head;
  const int length = true_length(layer, sequence), count = ceil_div(length, kChunkTokens);
  const int64_t slot = slot_of(layer, sequence);
  if (slot == kNoSlot) return;
  const bool fresh = layer.positions[sequence] <= 0;

  const KeyChunk* keys = chunks.keys + head_row / layer.group() * layer.chunks();
  const Mixing* mixings = chunks.mixings + head_row * layer.chunks();
  const auto fetch_into = [&](int place, int chunk) {
    if (!fetches) return;
    if (chunk < count) {
      const uint16_t* history = layer.conv_state + slot * layer.conv_rows() * layer.conv_width();
      fetch_window(stages[place], layer,
                   layer.x + sequence * layer.tokens * layer.x_columns + channel,
                   fresh ? nullptr : history + channel, chunk * kChunkTokens, length);
      fetch_chunk(stages[place].chunk, keys[chunk], mixings[chunk]);
    }
    commit_copies();
  };
  for (int chunk = 0; chunk < stage_count - 1; ++chunk) fetch_into(chunk, chunk);

  const ValueConvolution convolution(layer.conv_weight + (channel + warp_column) * kTaps);
  const int64_t corner = ((slot * layer.value_heads + head) * kWidth + sum_column(0)) * kWidth +
                         block_column + warp_column + sum_row(0);
  TileSums state[kWidthTiles] = {};
  if (computes && !fresh) {
#pragma unroll
    for (int i = 0; i < 8 * kWidthTiles; ++i) {
      state[i / 8][i % 8] = (layer.state + corner)[state_offset(i / 8, i % 8)];
    }
  }

  // A lane stores its four columns of a row side by side; `finish` puts them back in order.
  const int64_t row_elements = layer.value_heads * kWidth;
  uint16_t* y = layer.y + (sequence * layer.tokens + sum_row(0)) * row_elements + head * kWidth +
                block_column + warp_column + 2 * sum_column(0);
  int rows_left = length - sum_row(0);
  const auto emit = [&](const TileSums& tile) {
#pragma unroll
    for (int e = 0; e < 4; e += 2, y += 8 * row_elements, rows_left -= 8) {
      const Words<2> words{pack_bf16(tile[e], tile[e + 1]), pack_bf16(tile[e + 4], tile[e + 5])};
      if (rows_left > 0) store(y, words);
    }
  };

  for (int chunk = 0, place = 0, free_place = stage_count - 1; chunk < count; ++chunk) {
    if (stage_count == 1) {
      __syncthreads();
      fetch_into(0, chunk);
    }
    if (stage_count == kMostStages) {
      wait_for_copies<kMostStages - 2>();
    } else {
      wait_for_copies<0>();
    }
    __syncthreads();
    if (stage_count > 1) fetch_into(free_place, chunk + stage_count - 1);
    if (computes) {
      const Stage<kWarps>& stage = stages[place];
      const auto values = [&](int j) {
        return convolution(&stage.window[j * kTileEdge][2 * warp_column], stage.kValueRowBytes);
      };
      advance(state, stage.chunk, values, emit);
    }
    free_place = place;
    place = place + 1 == stage_count ? 0 : place + 1;
  }

  if (!computes) return;
#pragma unroll
  for (int i = 0; i < 8 * kWidthTiles; ++i) {
    (layer.next_state + corner)[state_offset(i / 8, i % 8)] = state[i / 8][i % 8];
  }
}

// Takes the narrowest blocks that all run at once; failing that, the widest, which fetch least.
template <int kWarps>
void launch_scan(const Layer& layer, const Chunks& chunks, const Gpu& gpu, Stream stream) {
  const dim3 grid(kWidthTiles / kWarps, layer.value_heads, layer.batch);
  if constexpr (kWarps < kWidthTiles) {
    if (grid.x * grid.y * grid.z > gpu.multiprocessors) {
      return launch_scan<2 * kWarps>(layer, chunks, gpu, stream);
    }
  }
  int device = 0, shared_bytes = 0;
  check_cuda(cudaGetDevice(&device), "found no GPU");
  check_cuda(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "could not query the GPU");
  const int stages = std::min<int>(shared_bytes / sizeof(Stage<kWarps>), kMostStages);
  launch_kernel(scan_chunks_kernel<kWarps>, grid, kThreads, stages * sizeof(Stage<kWarps>), stream,
                layer, chunks, stages);
}

}  // namespace

void scan_chunks(const Layer& layer, const Chunks& chunks, const Gpu& gpu, Stream stream) {
  launch_scan<2>(layer, chunks, gpu, stream);
}

}  // namespace thor_trt::gated_delta_net
