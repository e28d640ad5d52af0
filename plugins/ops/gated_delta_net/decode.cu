// A token of each sequence, and its drafts: d = beta (v - decay S^T k); S <- decay S + k d^T;
// o = S^T q.
//
// A block holds one value head's S in registers. It is fast because S is read and written once,
// and both products use the old S and so share one reduction: o = decay S^T q + (k . q) d. S first
// takes the last call's accepted drafts, and is stored after the first token. The drafts go on in
// registers, through the same code, and leave (decay, k, d) in the records. Warp t works out token
// t's gates and output. A key head's part of the convolution's state belongs to one block, which
// takes its value heads in turn, or to one cluster, which takes them at once.
#include "ops/gated_delta_net/head_state.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kLargestCluster = 4, kUsualTokens = 4, kMaxTokens = 1 + kMaxDrafts;
static_assert(kMaxTokens <= kHeadWarps);

// The call's row that holds token `t`, or else the last one.
__device__ int64_t token_row(const Layer& layer, int t) {
  return int64_t{blockIdx.y} * layer.tokens + min(t, layer.tokens - 1);
}

// One channel of the convolution.
template <int kTokens>
class Channel {
 public:
  __device__ Channel(const Layer& layer, int64_t slot, int channel)
      : offset_(slot * layer.conv_rows() * layer.conv_width() + channel),
        weights_(load<Words<kTaps / 2>>(layer.conv_weight + channel * kTaps)) {
    load_history(layer, 0);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      window_[kHistory + t] = layer.x[token_row(layer, t) * layer.x_columns + channel];
    }
  }

  __device__ void load_history(const Layer& layer, int accepted) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      window_[i] = layer.conv_state[offset_ + (accepted + i) * layer.conv_width()];
    }
  }

  __device__ void convolve(bool fresh, float (&tokens)[kTokens][kWidth]) {
    const auto weights = unpack_bf16(weights_);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) window_[i] = fresh ? 0 : window_[i];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kTaps; ++i) sum = fmaf(weights[i], bf16_to_float(window_[t + i]), sum);
      tokens[t][threadIdx.x % kWidth] = silu(sum);
    }
  }

  // After `convolve`.
  __device__ void store_state(const Layer& layer, int length) const {
#pragma unroll
    for (int i = 0; i < kHistory + kTokens - 1; ++i) {
      if (i >= kHistory && i >= kHistory + length - 1) break;
      layer.next_conv_state[offset_ + i * layer.conv_width()] =
          length ? window_[i + 1] : window_[i];
    }
  }

 private:
  int64_t offset_;
  Words<kTaps / 2> weights_;
  uint16_t window_[kHistory + kTokens];
};

// A token's numbers. The L2 norms are applied to the sums, not to q and k.
struct alignas(kChunkBytes) Factors {
  float k, decay, beta, q, q_dot_k;
};

using WarpSums = Columns[kHeadWarps][kWarp];

template <int kTokens>
struct alignas(kChunkBytes) Shared {
  static constexpr int kTurns = kTokens > 1 ? 2 : 1;  // With two, a token needs one barrier.

  float qk[2][kTokens][kWidth];
  float v[kTokens][kWidth];
  WarpSums from_q[kTurns], from_k[kTurns];
  Factors factors[kTokens];
  Replay replay;
};

__device__ float dot(const Columns& a, const Columns& b) {
  float sum = 0;
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) sum = fmaf(a[c], b[c], sum);
  return sum_over_lanes<kWarp>(sum);
}

__device__ Columns sum_over_warps(const WarpSums& parts) {
  Columns total{};
#pragma unroll
  for (int warp = 0; warp < kHeadWarps; ++warp) {
    const Columns part = parts[warp][lane_index()];
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) total[c] += part[c];
  }
  return total;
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

// Takes `state` through `length` tokens. Warp t gets token t's output, before its norm.
template <int kTokens>
__device__ Columns apply_rule(const Layer& layer, Shared<kTokens>& shared, HeadState& state,
                              Records* records, int length) {
  const int warp = threadIdx.x / kWarp, lane = lane_index(), column = HeadState::column();
  Columns o{};
#pragma unroll 1
  for (int t = 0; t < (kTokens > 1 ? length : 1); ++t) {
    const int turn = t % Shared<kTokens>::kTurns;
    const auto& k = shared.qk[1][t];
    shared.from_q[turn][warp][lane] = state.times(shared.qk[0][t]);
    shared.from_k[turn][warp][lane] = state.times(k);
    __syncthreads();

    const Factors factors = shared.factors[t];
    Columns delta = sum_over_warps(shared.from_k[turn]);
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      const float error = fmaf(-factors.decay * factors.k, delta[c], shared.v[t][column + c]);
      delta[c] = factors.k * factors.beta * error;
    }
    if (t == 0 ? length > 0 : t + 1 < length) state.update(factors.decay, k, delta);
    if (t == 0) state.store_next(layer);
    if (warp != t) continue;

    o = sum_over_warps(shared.from_q[turn]);
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      o[c] = factors.q * fmaf(factors.decay, o[c], factors.q_dot_k * delta[c]);
    }
    if (t == 0) continue;
    store(records->drafts[t - 1].k + column, load<Columns>(k + column));
    store(records->drafts[t - 1].delta + column, delta);
    if (lane == 0) records->decays[t - 1] = factors.decay;
  }
  return o;
}

// `kFirst` also convolves q and k, while the state is on its way. It only guesses `slot`, so that
// the state's loads wait for no other, and corrects it. If that was wrong it changes nothing else,
// and returns false.
template <int kTokens, bool kFirst, bool kCluster>
__device__ bool advance_head(const Layer& layer, Shared<kTokens>& shared, int64_t& slot,
                             int key_head, int head) {
  const int warp = threadIdx.x / kWarp, column = HeadState::column(), sequence = blockIdx.y;
  const int side = threadIdx.x / kWidth, feature = threadIdx.x % kWidth;
  const int64_t row = token_row(layer, kTokens > 1 ? warp : 0);

  const int length = min(max(layer.lengths[sequence], 0), layer.tokens);
  const int position = layer.positions[sequence];
  const int64_t true_slot = kFirst ? slot_of(layer, sequence) : slot;
  Records* const records = layer.records ? Records::of(layer, slot, head) : nullptr;
  const Records::Header header = records ? records->header : Records::Header{};
  Channel<kTokens> qk(layer, slot, (side * layer.key_heads + key_head) * kWidth + feature);
  Channel<kTokens> v(layer, slot, (2 * layer.key_heads + head) * kWidth + feature);
  const GateInputs gate_inputs(layer, row, head);
  HeadState state(layer, slot, head);
  if (true_slot != slot) {
    slot = true_slot;
    return false;
  }

  const bool fresh = position <= 0;
  const int accepted = accepted_drafts(layer, header, position);
  if (accepted) {
    if (kFirst) qk.load_history(layer, accepted);
    v.load_history(layer, accepted);
    shared.replay.fetch(*records, accepted);
  }
  if (kFirst) qk.convolve(fresh, shared.qk[side]);
  if (kFirst && !kCluster) qk.store_state(layer, length);
  const Gate gate = gate_inputs.gate();
  __syncthreads();
  if (kCluster) arrive_in_cluster();  // This block has used the old state of q and k.
  if (side == 1) {
    v.convolve(fresh, shared.v);
    v.store_state(layer, length);
  }
  if (warp < kTokens) {
    const auto q = load<Columns>(shared.qk[0][warp] + column);
    const auto k = load<Columns>(shared.qk[1][warp] + column);
    const Factors factors{rsqrtf(dot(k, k) + kL2Epsilon), exp2f(gate.log2_decay), gate.beta,
                          rsqrtf(dot(q, q) + kL2Epsilon), dot(q, k)};
    if (lane_index() == 0) shared.factors[warp] = factors;
  }
  if (records && threadIdx.x == kHeadThreads - 1) {
    records->header = {max(position, 0) + 1.0f, length - 1.0f};
  }
  if constexpr (kCluster) {
    wait_for_cluster();
    if (head == key_head * layer.group()) qk.store_state(layer, length);
  }

  const auto z = load<Words<kLaneColumns / 2>>(layer.x + row * layer.x_columns +
                                               layer.conv_width() + head * kWidth + column);
  const auto gain = load<Columns>(layer.norm_gain + column);
  if (fresh) state.clear();
  shared.replay.apply(state, accepted);
  Columns o = apply_rule(layer, shared, state, records, length);
  if (warp >= min(kTokens, layer.tokens)) return true;

  const float factor = norm_factor(dot(o, o), layer.epsilon);
  const Columns gates = unpack_bf16(z);
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    o[c] = warp < length ? o[c] * factor * gain[c] * silu(gates[c]) : 0;
  }
  store(layer.y + (row * layer.value_heads + head) * kWidth + column,
        pack_bf16<kLaneColumns>(&o[0]));
  return true;
}

// Before the wait, when the previous kernel might still write `slots`. It is within the pool.
__device__ int64_t guess_slot(const Layer& layer) {
  return layer.slots ? min(max(__ldcv(layer.slots + blockIdx.y), 0), layer.pool - 1) : blockIdx.y;
}

// While the previous kernel ends. With many blocks, memory is busy enough without their states.
// A step with drafts usually follows one with as many.
__device__ void prefetch_head(const Layer& layer, int64_t slot, int key_head, int head,
                              bool with_state) {
  const int member = threadIdx.x, drafts = layer.tokens - 1;
  const int rows = kHistory + drafts;  // Of the convolution's state. Its weights come after.
  if (member < 3 * (rows + 1)) {
    const int side = member % 3, row = member / 3;
    const int channel = (side * layer.key_heads + (side < 2 ? key_head : head)) * kWidth;
    const int64_t history = (slot * layer.conv_rows() + row) * layer.conv_width();
    if (row < rows) prefetch_to_l2(layer.conv_state + history + channel, 2 * kWidth);
    if (row == rows) prefetch_to_l2(layer.conv_weight + channel * kTaps, 2 * kTaps * kWidth);
  } else if (member == 2 * kWarp) {
    prefetch_to_l2(layer.a_log + head);
    prefetch_to_l2(layer.dt_bias + head);
    prefetch_to_l2(layer.norm_gain, sizeof(float) * kWidth);
  } else if (member == 3 * kWarp && layer.records) {
    prefetch_to_l2(Records::of(layer, slot, head), sizeof(float) * (1 + 2 * drafts) * kWidth);
  }
  if (with_state && lane_index() == 0) {
    const int64_t row = (slot * layer.value_heads + head) * kWidth + HeadState::first_row();
    prefetch_to_l2(layer.state + row * kWidth, sizeof(float) * kWarpRows * kWidth);
  }
}

template <int kTokens, bool kCluster>
__global__ void __launch_bounds__(kHeadThreads, 2) delta_decode_kernel(const Layer layer) {
  __shared__ Shared<kTokens> shared;
  const int group = layer.group(), key_head = kCluster ? blockIdx.x / group : blockIdx.x;
  const int head = kCluster ? blockIdx.x : key_head * group;
  int64_t slot = guess_slot(layer);
  prefetch_head(layer, slot, key_head, head, /*with_state=*/kCluster);
  wait_for_previous_kernel();
  while (!advance_head<kTokens, true, kCluster>(layer, shared, slot, key_head, head)) {
    if (slot != kNoSlot) continue;
    for (int t = 0; t < layer.tokens; ++t) {
      uint16_t* y = layer.y + (token_row(layer, t) * layer.value_heads + head) * kWidth;
      for (int i = threadIdx.x; i < (kCluster ? 1 : group) * kWidth; i += kHeadThreads) y[i] = 0;
    }
    return;
  }
  for (int i = 1; !kCluster && i < group; ++i) {
    advance_head<kTokens, false, false>(layer, shared, slot, key_head, head + i);
  }
}

template <int kTokens>
void launch(const Layer& layer, const Gpu& gpu, Stream stream) {
  // With SMs to spare, a head's time is that of its state through one SM. Otherwise two blocks
  // share an SM, and one loads while the other stores.
  const bool spare = layer.batch * layer.key_heads <= gpu.multiprocessors;
  if (spare && gpu.capability >= 90 && layer.group() > 1 && layer.group() <= kLargestCluster) {
    launch_early(delta_decode_kernel<kTokens, true>,
                 Grid(dim3(layer.value_heads, layer.batch), layer.group()), kHeadThreads, 0, gpu,
                 stream, layer);
  } else {
    launch_early(delta_decode_kernel<kTokens, false>, dim3(layer.key_heads, layer.batch),
                 kHeadThreads, 0, gpu, stream, layer);
  }
}

}  // namespace

void decode(const Layer& layer, const Gpu& gpu, Stream stream) {
  if (layer.tokens == 1) return launch<1>(layer, gpu, stream);
  if (layer.tokens <= kUsualTokens) return launch<kUsualTokens>(layer, gpu, stream);
  launch<kMaxTokens>(layer, gpu, stream);
}

}  // namespace thor_trt::gated_delta_net
