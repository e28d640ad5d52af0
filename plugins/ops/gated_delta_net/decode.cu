// One token of each sequence: d = beta (v - decay S^T k); S <- decay S + k d^T; o = S^T q.
//
// A block holds one value head's S in registers, 16 rows a warp and four columns a lane. It is fast
// because S is read and written once, and both products use the old S and so share one reduction:
// o = decay S^T q + (k . q) d. A key head's part of the convolution's state belongs to one block,
// which takes its value heads in turn, or to one cluster, which takes them at once.
#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kLargestCluster = 4;
constexpr int kWarpRows = kWidth / kWarps, kLaneColumns = kWidth / kWarp;
using Columns = Floats<kLaneColumns>;

// One channel of the convolution.
class Channel {
 public:
  __device__ Channel(const Layer& layer, int64_t sequence, int64_t slot, int channel)
      : offset_(slot * kHistory * layer.conv_width() + channel),
        weights_(load<Words<kTaps / 2>>(layer.conv_weight + channel * kTaps)) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      window_[i] = layer.conv_state[offset_ + i * layer.conv_width()];
    }
    window_[kHistory] = layer.x[sequence * layer.x_columns + channel];
  }

  __device__ float convolve(bool fresh) {
    const auto weights = unpack_bf16(weights_);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (fresh && i < kHistory) window_[i] = 0;
      sum += weights[i] * bf16_to_float(window_[i]);
    }
    return silu(sum);
  }

  // After `convolve`.
  __device__ void store_state(const Layer& layer, bool has_token) const {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      layer.next_conv_state[offset_ + i * layer.conv_width()] =
          has_token ? window_[i + 1] : window_[i];
    }
  }

 private:
  int64_t offset_;
  Words<kTaps / 2> weights_;
  uint16_t window_[kTaps];
};

struct alignas(kChunkBytes) Shared {
  float qk[2][kWidth];
  float v[kWidth];
  Columns from_q[kWarps][kWarp], from_k[kWarps][kWarp];
};

__device__ float dot(const Columns& a, const Columns& b) {
  return sum_over_lanes<kWarp>(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
}

__device__ Columns sum_over_warps(const Columns (&parts)[kWarps][kWarp]) {
  Columns total{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const Columns part = parts[warp][lane_index()];
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) total[c] += part[c];
  }
  return total;
}

// The compiler would move a plain load past the test of the slot.
__device__ Columns load_now(const float* address) {
  Columns x;
  asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "l"(address)
               : "memory");
  return x;
}

// The two halves of a barrier across the cluster.
__device__ void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// `kFirst` also convolves q and k, while the state is on its way. It only guesses `slot`, so that
// the state's loads wait for no other, and corrects it. If that was wrong it changes nothing else,
// and returns false.
template <bool kFirst, bool kCluster>
__device__ bool advance_head(const Layer& layer, Shared& shared, int64_t& slot, int key_head,
                             int head) {
  const int warp = threadIdx.x / kWarp, lane = lane_index(), column = lane * kLaneColumns;
  const int64_t sequence = blockIdx.y, head_row = sequence * layer.value_heads + head;
  const int side = threadIdx.x / kWidth, feature = threadIdx.x % kWidth;

  const int32_t length = layer.lengths[sequence], position = layer.positions[sequence];
  const int64_t true_slot = kFirst ? slot_of(layer, sequence) : slot;
  Channel qk(layer, sequence, slot, (side * layer.key_heads + key_head) * kWidth + feature);
  Channel v(layer, sequence, slot, (2 * layer.key_heads + head) * kWidth + feature);
  const GateInputs gate_inputs(layer, sequence, head);
  const auto z = load<Words<kLaneColumns / 2>>(layer.x + sequence * layer.x_columns +
                                               layer.conv_width() + head * kWidth + column);
  const auto gain = load<Columns>(layer.norm_gain + column);
  const int64_t first =
      ((slot * layer.value_heads + head) * kWidth + warp * kWarpRows) * kWidth + column;
  Columns state[kWarpRows];
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) state[r] = load_now(layer.state + first + r * kWidth);
  if (true_slot != slot) {
    slot = true_slot;
    return false;
  }

  const bool fresh = position <= 0, has_token = length > 0;
  if (kFirst) shared.qk[side][feature] = qk.convolve(fresh);
  if (kFirst && !kCluster) qk.store_state(layer, has_token);
  const Gate gate = gate_inputs.gate();
  __syncthreads();
  if (kCluster) arrive_in_cluster();  // This block has used the old state of q and k.
  if (side == 0) {
    shared.v[feature] = v.convolve(fresh);
    v.store_state(layer, has_token);
  }

  // The L2 norms are applied to the sums, not to q and k.
  const auto q = load<Columns>(&shared.qk[0][column]), k = load<Columns>(&shared.qk[1][column]);
  const float q_factor = rsqrtf(dot(q, q) + kL2Epsilon), k_factor = rsqrtf(dot(k, k) + kL2Epsilon);
  const float q_dot_k = dot(q, k), decay = exp2f(gate.log2_decay);
  const float *q_rows = &shared.qk[0][warp * kWarpRows], *k_rows = &shared.qk[1][warp * kWarpRows];
  Columns from_q{}, from_k{};
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    if (fresh) state[r] = {};
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      from_q[c] += q_rows[r] * state[r][c];
      from_k[c] += k_rows[r] * state[r][c];
    }
  }
  shared.from_q[warp][lane] = from_q;
  shared.from_k[warp][lane] = from_k;
  __syncthreads();

  if constexpr (kCluster) {
    wait_for_cluster();
    if (head == key_head * layer.group()) qk.store_state(layer, has_token);
  }
  Columns delta = sum_over_warps(shared.from_k);
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    delta[c] = k_factor * gate.beta * (shared.v[column + c] - decay * k_factor * delta[c]);
  }
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      if (has_token) state[r][c] = decay * state[r][c] + k_rows[r] * delta[c];
    }
    store(layer.next_state + first + r * kWidth, state[r]);
  }
  if (warp != 0) return true;

  Columns o = sum_over_warps(shared.from_q);
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) o[c] = q_factor * (decay * o[c] + q_dot_k * delta[c]);
  const float factor = norm_factor(dot(o, o), layer.epsilon);
  const Columns gates = unpack_bf16(z);
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    o[c] = has_token ? o[c] * factor * gain[c] * silu(gates[c]) : 0;
  }
  store(layer.y + head_row * kWidth + column, pack_bf16<kLaneColumns>(&o[0]));
  return true;
}

// Before the wait, when the previous kernel might still write `slots`. It is within the pool.
__device__ int64_t guess_slot(const Layer& layer) {
  return layer.slots ? min(max(__ldcv(layer.slots + blockIdx.y), 0), layer.pool - 1) : blockIdx.y;
}

// While the previous kernel ends. With many blocks, memory is busy enough without their states.
__device__ void prefetch_head(const Layer& layer, int64_t slot, int key_head, int head,
                              bool with_state) {
  const int member = threadIdx.x;
  if (member < 3 * kTaps) {
    const int side = member / kTaps, tap = member % kTaps;
    const int channel = (side * layer.key_heads + (side < 2 ? key_head : head)) * kWidth;
    const uint16_t* history = layer.conv_state + (slot * kHistory + tap) * layer.conv_width();
    if (tap < kHistory) prefetch_to_l2(history + channel, 2 * kWidth);
    if (tap == kHistory) prefetch_to_l2(layer.conv_weight + channel * kTaps, 2 * kTaps * kWidth);
  } else if (member == kWarp) {
    prefetch_to_l2(layer.a_log + head);
    prefetch_to_l2(layer.dt_bias + head);
    prefetch_to_l2(layer.norm_gain, sizeof(float) * kWidth);
  }
  if (with_state && lane_index() == 0) {
    const int64_t row = (slot * layer.value_heads + head) * kWidth + member / kWarp * kWarpRows;
    prefetch_to_l2(layer.state + row * kWidth, sizeof(float) * kWarpRows * kWidth);
  }
}

template <bool kCluster>
__global__ void __launch_bounds__(kThreads, 2) delta_decode_kernel(const Layer layer) {
  __shared__ Shared shared;
  const int group = layer.group(), key_head = kCluster ? blockIdx.x / group : blockIdx.x;
  const int head = kCluster ? blockIdx.x : key_head * group;
  int64_t slot = guess_slot(layer);
  prefetch_head(layer, slot, key_head, head, /*with_state=*/kCluster);
  wait_for_previous_kernel();
  while (!advance_head<true, kCluster>(layer, shared, slot, key_head, head)) {
    if (slot != kNoSlot) continue;
    uint16_t* y = layer.y + (int64_t{blockIdx.y} * layer.value_heads + head) * kWidth;
    for (int i = threadIdx.x; i < (kCluster ? 1 : group) * kWidth; i += kThreads) y[i] = 0;
    return;
  }
  for (int i = 1; !kCluster && i < group; ++i) {
    advance_head<false, false>(layer, shared, slot, key_head, head + i);
  }
}

}  // namespace

void decode(const Layer& layer, const Gpu& gpu, Stream stream) {
  // With SMs to spare, a head's time is that of its state through one SM. Otherwise two blocks
  // share an SM, and one loads while the other stores.
  const bool spare = layer.batch * layer.key_heads <= gpu.multiprocessors;
  if (spare && gpu.capability >= 90 && layer.group() > 1 && layer.group() <= kLargestCluster) {
    launch_early(delta_decode_kernel<true>,
                 Grid(dim3(layer.value_heads, layer.batch), layer.group()), kThreads, 0, gpu,
                 stream, layer);
  } else {
    launch_early(delta_decode_kernel<false>, dim3(layer.key_heads, layer.batch), kThreads, 0, gpu,
                 stream, layer);
  }
}

}  // namespace thor_trt::gated_delta_net
