// Everything about a chunk that does not depend on the state; kernels.h has the formulas.
//
// A block owns one chunk of one key head. Its two teams of four warps convolve q and k, and then
// take a value head each. With L the strictly lower part of K K^T, M = inverse(diag(1 / beta) + L)
// needs no gates, which come in afterwards as exponentials of differences and so cannot overflow.
// M's diagonal tiles are solved by substitution in FP32, which stays exact for repeated keys, and
// the rest on tensor cores: M[i, j] = -(sum over j < k <= i of M[i, k] L[k, j]) M[j, j].
#include "ops/gated_delta_net/convolve.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kTeams = 2, kThreads = kTeams * kTeamThreads, kResidentBlocks = 2;
constexpr int kBankPadding = 4;

struct alignas(kChunkBytes) HeadShared {
  float diagonal[kChunkTokens][kTileEdge + kBankPadding];  // M's diagonal tiles.
  float log2_decay[kChunkTokens];                          // G, in base 2.
  float beta[kChunkTokens];
};

struct alignas(kChunkBytes) Shared {
  uint8_t qk[2][kChunkTokens][kRowBytes];
  float gram[kChunkTokens][kChunkTokens + kBankPadding];  // The lower tiles of K K^T.
  HeadShared heads[kTeams];
};

// Tile (i, j) of Q K^T for side 0, and of K K^T for side 1.
__device__ TileSums times_keys(const Shared& shared, int side, int i, int j) {
  TileSums sums{};
#pragma unroll
  for (int step = 0; step < kWidthTiles; ++step) {
    add_product(sums, load_tile(&shared.qk[side][i * kTileEdge][step * kTileRowBytes], kRowBytes),
                load_right(&shared.qk[1][j * kTileEdge][step * kTileRowBytes], kRowBytes));
  }
  return sums;
}

__device__ void fill_gram(Shared& shared) {
  for (int tile = threadIdx.x / kWarp; tile < triangle_index(kChunkTiles, 0);
       tile += kThreads / kWarp) {
    int i = 0, j = tile;
    while (j > i) j -= ++i;
    const TileSums sums = times_keys(shared, 1, i, j);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      shared.gram[i * kTileEdge + sum_row(e)][j * kTileEdge + sum_column(e)] = sums[e];
    }
  }
}

// A lane's two tokens. Past the last of the chunk's `tokens`, it is repeated.
struct GatePair {
  GateInputs inputs[2];

  __device__ GatePair(const Layer& layer, int64_t first_token, int tokens, int head)
      : inputs{{layer, first_token + min(2 * lane_index(), tokens - 1), head},
               {layer, first_token + min(2 * lane_index() + 1, tokens - 1), head}} {}
};

// By one warp. Padding neither decays the state nor writes to it.
__device__ void fill_gates(const GatePair& pair, int tokens, HeadShared& shared, Mixing& mixing) {
  const int lane = lane_index();
  Gate gates[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) gates[i] = 2 * lane + i < tokens ? pair.inputs[i].gate() : Gate{0, 0};
  float running = gates[0].log2_decay + gates[1].log2_decay;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, running, step);
    if (lane >= step) running += earlier;
  }
  const float total = __shfl_sync(kAllLanes, running, kWarp - 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float sum = i ? running : running - gates[1].log2_decay;
    shared.log2_decay[2 * lane + i] = sum;
    shared.beta[2 * lane + i] = gates[i].beta;
    mixing.from_start[2 * lane + i] = exp2f(sum);
    mixing.to_end[2 * lane + i] = exp2f(total - sum);
  }
}

// One column of one diagonal tile.
__device__ void substitute(const Shared& shared, HeadShared& head, int column) {
  const int first = column / kTileEdge * kTileEdge;
  float solved[kTileEdge];
#pragma unroll
  for (int i = 0; i < kTileEdge; ++i) {
    const auto gram = load<Floats<kTileEdge>>(&shared.gram[first + i][first]);
    float rest = first + i == column;
#pragma unroll
    for (int k = 0; k < i; ++k) rest -= gram[k] * solved[k];
    solved[i] = head.beta[first + i] * rest;
  }
#pragma unroll
  for (int i = 0; i < kTileEdge; ++i) head.diagonal[first + i][column - first] = solved[i];
}

template <int kColumns>
__device__ RightFragment transposed_tile(const float (*rows)[kColumns], int first_column) {
  TileSums values;
#pragma unroll
  for (int e = 0; e < 8; ++e) values[e] = rows[sum_column(e)][first_column + sum_row(e)];
  return as_right(narrow_to_half(values));
}

// One row of tiles of both triangles.
__device__ void write_tile_row(const Shared& shared, const HeadShared& head, int i,
                               Mixing& mixing) {
  Fragment solved[kChunkTiles];
#pragma unroll
  for (int j = kChunkTiles - 1; j >= 0; --j) {
    if (j > i) continue;
    TileSums solve{};
    if (j == i) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        solve[e] = head.diagonal[j * kTileEdge + sum_row(e)][sum_column(e)];
      }
    } else {
      TileSums sum{};
#pragma unroll
      for (int k = j + 1; k < kChunkTiles; ++k) {
        if (k > i) continue;
        add_product(sum, solved[k], transposed_tile(shared.gram + k * kTileEdge, j * kTileEdge));
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) sum[e] = -sum[e];
      add_product(solve, narrow_to_half(sum), transposed_tile(head.diagonal + j * kTileEdge, 0));
    }
    solved[j] = narrow_to_half(solve);

    TileSums scores = times_keys(shared, 0, i, j);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int row = i * kTileEdge + sum_row(e), column = j * kTileEdge + sum_column(e);
      const float decay =
          row >= column ? fast_exp2(head.log2_decay[row] - head.log2_decay[column]) : 0;
      solve[e] *= decay;
      scores[e] *= decay;
    }
    store(mixing.solve.tiles[triangle_index(i, j)][lane_index()], as_right(narrow_to_half(solve)));
    store(mixing.scores.tiles[triangle_index(i, j)][lane_index()], narrow_to_half(scores));
  }
}

struct Place {
  int key_head, chunk;

  // The last chunks go first, which leaves the first ones in L2 for the scan.
  __device__ Place(const Layer& layer, unsigned block)
      : key_head(block % layer.key_heads), chunk((gridDim.x - 1 - block) / layer.key_heads) {}
};

// Starts q and k on their way for the block that takes this one's place on the SM.
__device__ void prefetch_for(const Layer& layer, unsigned block) {
  if (block >= gridDim.x) return;
  const Place place(layer, block);
  const int token = place.chunk * kChunkTokens + threadIdx.x / 4;
  const int head = threadIdx.x / 2 % 2 * layer.key_heads + place.key_head;
  if (token >= layer.tokens) return;
  prefetch_to_l2(layer.x + (int64_t{blockIdx.y} * layer.tokens + token) * layer.x_columns +
                 head * kWidth + threadIdx.x % 2 * (kWidth / 2));
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    prepare_chunks_kernel(const Layer layer, const Chunks chunks, const int wave_blocks) {
  Shared& shared = *dynamic_shared<Shared>();
  const auto [key_head, chunk] = Place(layer, blockIdx.x);
  const int64_t sequence = blockIdx.y;
  const int first_token = chunk * kChunkTokens, length = true_length(layer, sequence);
  if (first_token >= length) return;
  const int team = threadIdx.x / kTeamThreads, member = threadIdx.x % kTeamThreads;
  const int tokens = length - first_token, group = layer.group();
  const auto load_gates = [&, first_head = key_head * group](int i) {
    return GatePair(layer, sequence * layer.tokens + first_token, tokens,
                    first_head + min(i, group - 1));
  };

  KeyChunk& keys = chunks.keys[(sequence * layer.key_heads + key_head) * layer.chunks() + chunk];
  const Patch patch(layer, sequence, first_token, length, team * layer.key_heads + key_head);
  GatePair gates = load_gates(team);
  patch.convolve([&](int row, int column, Floats<8> values) {
    float squares = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) squares += values[c] * values[c];
    const float factor = rsqrtf(sum_over_lanes<Patch::kRowLanes>(squares) + kL2Epsilon);
#pragma unroll
    for (int c = 0; c < 8; ++c) values[c] *= factor;
    const Words<4> words = narrow_to_half(values);
    store(&shared.qk[team][row][2 * column], words);
    store(&(team ? keys.k : keys.q)[row][column], words);
  });

  prefetch_for(layer, blockIdx.x + wave_blocks);
  __syncthreads();
  fill_gram(shared);

  HeadShared& mine = shared.heads[team];
  // The teams take their warps in opposite orders, which evens out the SM's four schedulers.
  const int turned = team ? member ^ (kTeamThreads - kWarp) : member;
  for (int first = 0; first < group; first += kTeams) {
    const bool has_head = first + team < group;
    const int64_t head_row = sequence * layer.value_heads + key_head * group + first + team;
    Mixing* mixing = chunks.mixings + head_row * layer.chunks() + chunk;
    if (first) {
      gates = load_gates(first + team);
      __syncthreads();
    }
    if (has_head && member / kWarp == kChunkTiles - 1 - team)
      fill_gates(gates, tokens, mine, *mixing);
    __syncthreads();
    if (has_head && turned < kChunkTokens) substitute(shared, mine, turned);
    __syncthreads();
    if (has_head) write_tile_row(shared, mine, turned / kWarp, *mixing);
  }
}

}  // namespace

void prepare_chunks(const Layer& layer, const Chunks& chunks, const Gpu& gpu, Stream stream) {
  launch_kernel(prepare_chunks_kernel, dim3(layer.chunks() * layer.key_heads, layer.batch),
                kThreads, sizeof(Shared), stream, layer, chunks,
                kResidentBlocks * gpu.multiprocessors);
}

}  // namespace thor_trt::gated_delta_net
