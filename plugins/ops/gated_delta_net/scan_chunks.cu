// Carries the state S through the chunks, with `Mixing` as kernels.h defines it:
//   U = solve (V - from_start K S);  O = from_start Q S + scores U;
//   S <- from_start[last] S + K^T (to_end U).
//
// Columns of S are independent. A warp keeps 16 of them in FP32 registers from the first chunk to
// the last, transposed, so that each product's sums are already laid out as the next one's operand:
// nothing passes between warps. A block has two, four or eight such warps, by how many SMs there
// are for each head, and its last four warps fetch the chunks ahead.
#include <algorithm>

#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kThreads = kWidthTiles * kWarp, kFetchers = 4 * kWarp;
constexpr int kFewestWarps = 2, kFewestStages = 2, kMostStages = 3;

// In shared memory, V's columns for this block follow.
struct alignas(kChunkBytes) Stage {
  uint8_t qk[2 * kChunkTokens][kRowBytes];
  Mixing mixing;
};

struct Plan {
  int warps, stages;

  constexpr int v_row_bytes() const { return warps * kTileRowBytes + kChunkBytes; }
  constexpr int stage_bytes() const { return sizeof(Stage) + kChunkTokens * v_row_bytes(); }
};

template <int kWarps>
__device__ void fetch(Stage& stage, const KeyChunk& keys, const ValueChunk& values,
                      int first_column) {
  const int fetcher = threadIdx.x % kFetchers;
  constexpr int kKeyLanes = 2 * kWidth / kChunkBytes, kValueLanes = 2 * kWarps;
  const auto* qk = reinterpret_cast<const uint8_t*>(&keys) + fetcher * kChunkBytes;
  uint8_t* target = &stage.qk[fetcher / kKeyLanes][fetcher % kKeyLanes * kChunkBytes];
#pragma unroll
  for (int row = 0; row < 2 * kChunkTokens; row += kFetchers / kKeyLanes) {
    copy_chunk_async(target + row * kRowBytes, qk + row * 2 * kWidth);
  }
#pragma unroll
  for (int first = 0; first < sizeof(Mixing); first += kFetchers * kChunkBytes) {
    const int byte = first + fetcher * kChunkBytes;
    if (byte >= sizeof(Mixing)) break;
    copy_chunk_async(reinterpret_cast<uint8_t*>(&stage.mixing) + byte,
                     reinterpret_cast<const uint8_t*>(&values.mixing) + byte);
  }
  constexpr int kValueRowBytes = Plan{kWarps, 0}.v_row_bytes();
  auto* v = reinterpret_cast<uint8_t*>(&stage + 1) + fetcher % kValueLanes * kChunkBytes;
#pragma unroll
  for (int first = 0; first < kChunkTokens; first += kFetchers / kValueLanes) {
    const int row = first + fetcher / kValueLanes;
    copy_chunk_async(v + row * kValueRowBytes,
                     &values.v[row][first_column + fetcher % kValueLanes * kChunkBytes / 2]);
  }
}

__device__ Fragment triangle_tile(const Triangle& triangle, int row, int column) {
  return load<Fragment>(triangle.tiles[triangle_index(row, column)][lane_index()]);
}

// `state` and `outputs` are tiles of S^T and of O.
__device__ void advance(TileSums (&state)[kWidthTiles], TileSums (&outputs)[kChunkTiles],
                        const Stage& stage, const uint8_t* v, int v_row_bytes) {
  const Mixing& mixing = stage.mixing;
  const auto q = [&](int i, int j) { return &stage.qk[i * kTileEdge][j * kTileRowBytes]; };
  const auto k = [&](int i, int j) { return q(kChunkTiles + i, j); };

  TileSums recalled[kChunkTiles] = {};
  const float chunk_decay = mixing.from_start[kChunkTokens - 1];
#pragma unroll
  for (int j = 0; j < kWidthTiles; ++j) {
    const Fragment narrow = narrow_to_half(state[j]);
#pragma unroll
    for (int i = 0; i < kChunkTiles; ++i) {
      add_product(recalled[i], narrow, load_tile(k(i, j), kRowBytes));
      add_product(outputs[i], load_tile(q(i, j), kRowBytes), narrow);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) state[j][e] *= chunk_decay;
  }

  TileSums updates[kChunkTiles] = {};
#pragma unroll
  for (int j = 0; j < kChunkTiles; ++j) {
    const float* from_start = mixing.from_start + j * kTileEdge;
    TileSums rest = widen_half(load_tile_transposed(v + j * kTileEdge * v_row_bytes, v_row_bytes));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      rest[e] -= from_start[sum_column(e)] * recalled[j][e];
      outputs[j][e] *= from_start[sum_row(e)];
    }
    const Fragment narrow = narrow_to_half(rest);
#pragma unroll
    for (int i = j; i < kChunkTiles; ++i) {
      add_product(updates[i], narrow, triangle_tile(mixing.solve, i, j));
    }
  }

#pragma unroll
  for (int j = 0; j < kChunkTiles; ++j) {
    const Fragment update = narrow_to_half(updates[j]);
#pragma unroll
    for (int i = j; i < kChunkTiles; ++i) {
      add_product(outputs[i], triangle_tile(mixing.scores, i, j), update);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) updates[j][e] *= mixing.to_end[j * kTileEdge + sum_column(e)];
    const Fragment decayed = narrow_to_half(updates[j]);
#pragma unroll
    for (int i = 0; i < kWidthTiles; ++i) {
      add_product(state[i], decayed, load_tile_transposed(k(j, i), kRowBytes));
    }
  }
}

// A lane's four columns of a row are stored side by side; `finish` puts them back in order.
__device__ void store_outputs(const TileSums (&outputs)[kChunkTiles], uint16_t* corner,
                              int row_elements, int rows) {
#pragma unroll
  for (int i = 0; i < kChunkTiles; ++i) {
    const Words<4> words = pack_bf16<8>(&outputs[i][0]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = i * kTileEdge + sum_row(2 * half);
      uint16_t* target = corner + row * row_elements + 2 * sum_column(0);
      if (row < rows) store(target, Words<2>{words[half], words[half + 2]});
    }
  }
}

template <int kWarps>
__global__ void __launch_bounds__(kThreads, 1)
    scan_chunks_kernel(const Layer layer, const Chunks chunks, const int stages) {
  constexpr Plan kPlan{kWarps, 0};
  uint8_t* const memory = dynamic_shared();
  const auto stage = [&](int i) {
    return reinterpret_cast<Stage*>(memory + i * kPlan.stage_bytes());
  };
  const int warp = threadIdx.x / kWarp, head = blockIdx.y;
  const int first_column = blockIdx.x * kWarps * kTileEdge,
            column = first_column + warp * kTileEdge;
  const bool computes = warp < kWarps, fetches = threadIdx.x >= kThreads - kFetchers;
  const int64_t sequence = blockIdx.z, head_row = sequence * layer.value_heads + head;
  const int length = true_length(layer, sequence), count = ceil_div(length, kChunkTokens);

  const KeyChunk* keys = chunks.keys + head_row / layer.group() * layer.chunks();
  const ValueChunk* values = chunks.values + head_row * layer.chunks();
  const auto fetch_into = [&](int slot, int chunk) {
    if (!fetches) return;
    if (chunk < count) fetch<kWarps>(*stage(slot), keys[chunk], values[chunk], first_column);
    commit_copies();
  };
  for (int chunk = 0; chunk < stages - 1; ++chunk) fetch_into(chunk, chunk);

  const int64_t corner = head_row * kWidth * kWidth + column;
  const auto place = [](int j, int e) {
    return (j * kTileEdge + sum_column(e)) * kWidth + sum_row(e);
  };
  TileSums state[kWidthTiles] = {};
  if (computes && layer.positions[sequence] > 0) {
#pragma unroll
    for (int i = 0; i < 8 * kWidthTiles; ++i) {
      state[i / 8][i % 8] = (layer.state + corner)[place(i / 8, i % 8)];
    }
  }

  const int row_elements = layer.value_heads * kWidth;
  uint16_t* y = layer.y + sequence * layer.tokens * row_elements + head * kWidth + column;
  for (int chunk = 0, slot = 0, free_slot = stages - 1; chunk < count; ++chunk) {
    if (stages == kMostStages) {
      wait_for_copies<kMostStages - 2>();
    } else {
      wait_for_copies<0>();
    }
    __syncthreads();
    fetch_into(free_slot, chunk + stages - 1);
    if (computes) {
      TileSums outputs[kChunkTiles] = {};
      const auto* v = reinterpret_cast<const uint8_t*>(stage(slot) + 1) + warp * kTileRowBytes;
      advance(state, outputs, *stage(slot), v, kPlan.v_row_bytes());
      store_outputs(outputs, y, row_elements, length - chunk * kChunkTokens);
      y += kChunkTokens * row_elements;
    }
    free_slot = slot;
    slot = slot + 1 == stages ? 0 : slot + 1;
  }

  if (!computes) return;
#pragma unroll
  for (int i = 0; i < 8 * kWidthTiles; ++i) {
    (layer.next_state + corner)[place(i / 8, i % 8)] = state[i / 8][i % 8];
  }
}

// The narrowest blocks that still all run at once; failing that, the widest, which fetch least.
Plan choose_plan(const Layer& layer, const Gpu& gpu) {
  int device = 0, shared_bytes = 0;
  check_cuda(cudaGetDevice(&device), "found no GPU");
  check_cuda(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
             "could not query the GPU");
  const int all_warps = layer.batch * layer.value_heads * kWidthTiles;
  int warps = kFewestWarps;
  while (warps < kWidthTiles && all_warps / warps > gpu.multiprocessors &&
         kFewestStages * Plan{2 * warps, 0}.stage_bytes() <= shared_bytes) {
    warps *= 2;
  }
  return {warps,
          std::clamp(shared_bytes / Plan{warps, 0}.stage_bytes(), kFewestStages, kMostStages)};
}

}  // namespace

void scan_chunks(const Layer& layer, const Chunks& chunks, const Gpu& gpu, Stream stream) {
  const Plan plan = choose_plan(layer, gpu);
  const auto kernel = plan.warps == 2   ? scan_chunks_kernel<2>
                      : plan.warps == 4 ? scan_chunks_kernel<4>
                                        : scan_chunks_kernel<8>;
  launch_kernel(kernel, dim3(kWidthTiles / plan.warps, layer.value_heads, layer.batch), kThreads,
                plan.stages * plan.stage_bytes(), stream, layer, chunks, plan.stages);
}

}  // namespace thor_trt::gated_delta_net
