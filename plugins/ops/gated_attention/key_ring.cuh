// How the tuned prefill kernels divide their work, and bring keys and values to shared memory.
//
// A block has 128 rows. The blocks of a cluster, which may be just one, have neighbouring rows and
// take the same steps, so each loads a part of every step for all. Steps are counted back from the
// last key that the cluster sees. So nothing past that key is read, which matters since it may be
// NaN; the first step starts before the cache instead, where TMA gives zeros.
#pragma once

#include "device/base/tensor_copy.cuh"
#include "device/base/tensor_map.cuh"
#include "ops/gated_attention/attend.cuh"

namespace thor_trt::gated_attention {

// In shared memory, heads are cut into panels of 64 features, each swizzled as TMA does it.
constexpr int kPanels = 2 * kWidth / kSwizzledRowBytes;
constexpr int kSwizzleGroupBytes = 8 * kSwizzledRowBytes;

struct CacheMaps {
  CacheMaps(const Layer& layer, uint32_t step_keys)
      : keys(map(layer, layer.keys, step_keys)), values(map(layer, layer.values, step_keys)) {}

  CUtensorMap keys, values;

 private:
  static CUtensorMap map(const Layer& layer, uint16_t* caches, uint32_t step_keys) {
    return encode_tensor_map(
        caches, 1,
        {2 * kWidth, cuuint64_t(layer.capacity), cuuint64_t(layer.pool * layer.key_heads)},
        {kSwizzledRowBytes, step_keys, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
  }
};

// A block's rows and keys. The grid is blocks of rows by sequences by splits.
struct BlockWork {
  Span span;
  int key_head, first_row;
  int first_key = 0, steps = 0;  // The same throughout a cluster.
  bool is_split;                 // Whether it gives partials, and not the output.

  __device__ BlockWork(const Layer& layer, const Splits& splits, int cluster, int step_keys)
      : span(layer, blockIdx.y) {
    // The last rows see the most keys, so they go first.
    const int team = (gridDim.x - 1 - blockIdx.x) / cluster, team_rows = cluster * kTunedBlockRows;
    const int team_row = team / layer.key_heads * team_rows;
    key_head = team % layer.key_heads;
    first_row = team_row + blockIdx.x % cluster * kTunedBlockRows;
    const int used = max(Shares(span, splits, kFewestSplitSteps).used, 1), split = blockIdx.z;
    is_split = used > 1 || split > 0;
    if (split >= used || team_row / layer.group() >= span.length) return;
    const int end = span.start + min(span.length, (team_row + team_rows - 1) / layer.group() + 1);
    const int all_steps = ceil_div(end, step_keys), first_step = all_steps * split / used;
    steps = all_steps * (split + 1) / used - first_step;
    first_key = end - (all_steps - first_step) * step_keys;
  }
};

// A slot holds a step's keys or its values. Keys are one step ahead: K0, K1, V0, K2, V1 and so on.
template <int kKeysValue, int kClusterValue>
struct alignas(1024) KeyRing {
  static constexpr int kKeys = kKeysValue, kCluster = kClusterValue;
  static constexpr int kPanelBytes = kKeys * kSwizzledRowBytes;
  static constexpr int kSlots = (160 << 10) / (kPanels * kPanelBytes);  // The queries take 64 KiB.
  static_assert(kKeys <= kFewestSplitSteps * kStepKeys, "every split must have a step");
  using Cursor = RingCursor<kSlots>;

  uint8_t slots[kSlots][kPanels][kPanelBytes];
  RingBarriers<kSlots> barriers;

  // From one thread. It returns once no block has a slot left to release, so this one may end.
  __device__ void load(const Layer& layer, const CacheMaps& maps, const BlockWork& work) {
    const int cache = work.span.slot * layer.key_heads + work.key_head;
    Cursor at;
#pragma unroll 1
    for (int step = 0, key = work.first_key; step <= work.steps; ++step, key += kKeys) {
      if (step < work.steps) fill(at, maps.keys, cache, key);
      if (step > 0) fill(at, maps.values, cache, key - kKeys);
    }
#pragma unroll 1
    for (int i = 0; i < kSlots; ++i, at.advance()) barriers.wait_empty(at);
  }

 private:
  __device__ void fill(Cursor& at, const CUtensorMap& map, int cache, int key) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    Barrier& full = barriers.full[at.stage];
    barriers.wait_empty(at);
    full.arrive_expecting(sizeof(slots[0]));
#pragma unroll
    for (int first = 0; first < kPanels; first += kCluster) {
      const int panel = first + blockIdx.x % kCluster, byte = panel * kSwizzledRowBytes;
      if constexpr (kCluster == 1) {
        cute::SM90_TMA_LOAD_3D::copy(&map, full.word(), kHint, slots[at.stage][panel], byte, key,
                                     cache);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, full.word(), (1 << kCluster) - 1, kHint,
                                               slots[at.stage][panel], byte, key, cache);
      }
    }
    at.advance();
  }
};

}  // namespace thor_trt::gated_attention
