// One token of each sequence: d = beta (v - decay S^T k); S <- decay S + k d^T; o = S^T q.
//
// A block owns a key head, so no other block touches its part of the convolution's state. A team of
// eight warps holds one value head's S in registers, 16 rows a warp and four columns a lane. It is
// fast because S is read and written once, and both products use the old S and so share one
// reduction: o = decay S^T q + (k . q) d.
#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kTeamWarps = 8, kTeamThreads = kTeamWarps * kWarp, kMaxTeams = 2;
constexpr int kWarpRows = kWidth / kTeamWarps, kLaneColumns = kWidth / kWarp;
using Columns = Floats<kLaneColumns>;

// One channel of the convolution.
class Channel {
 public:
  __device__ Channel(const Layer& layer, int64_t sequence, int channel)
      : offset_(sequence * kHistory * layer.conv_width() + channel),
        weights_(load<Words<kTaps / 2>>(layer.conv_weight + channel * kTaps)) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      window_[i] = layer.conv_state[offset_ + i * layer.conv_width()];
    }
    window_[kHistory] = layer.x[sequence * layer.x_columns + channel];
  }

  // Stores the next state and returns the output.
  __device__ float advance(const Layer& layer, bool fresh, bool has_token) {
    const auto weights = unpack_bf16(weights_);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (fresh && i < kHistory) window_[i] = 0;
      sum += weights[i] * bf16_to_float(window_[i]);
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      layer.next_conv_state[offset_ + i * layer.conv_width()] =
          has_token ? window_[i + 1] : window_[i];
    }
    return silu(sum);
  }

 private:
  int64_t offset_;
  Words<kTaps / 2> weights_;
  uint16_t window_[kTaps];
};

struct alignas(kChunkBytes) Shared {
  float qk[2][kWidth];
  float v[kMaxTeams][kWidth];
  Columns from_q[kMaxTeams][kTeamWarps][kWarp], from_k[kMaxTeams][kTeamWarps][kWarp];
};

__device__ float dot(const Columns& a, const Columns& b) {
  return sum_over_lanes<kWarp>(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
}

__device__ Columns sum_over_warps(const Columns (&parts)[kTeamWarps][kWarp]) {
  Columns total{};
#pragma unroll
  for (int warp = 0; warp < kTeamWarps; ++warp) {
    const Columns part = parts[warp][lane_index()];
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) total[c] += part[c];
  }
  return total;
}

// `kFirst` also convolves q and k, while the state is on its way.
template <bool kFirst>
__device__ void advance_head(const Layer& layer, Shared& shared, int head) {
  const int team = threadIdx.x / kTeamThreads, member = threadIdx.x % kTeamThreads;
  const int warp = member / kWarp, lane = lane_index(), column = lane * kLaneColumns;
  const int64_t sequence = blockIdx.y, head_row = sequence * layer.value_heads + head;
  const int side = member / kWidth, feature = member % kWidth;

  const int32_t length = layer.lengths[sequence], position = layer.positions[sequence];
  Channel qk(layer, sequence, (side * layer.key_heads + blockIdx.x) * kWidth + feature);
  Channel v(layer, sequence, (2 * layer.key_heads + head) * kWidth + feature);
  const GateInputs gate_inputs(layer, sequence, head);
  const auto z = load<Words<kLaneColumns / 2>>(layer.x + sequence * layer.x_columns +
                                               layer.conv_width() + head * kWidth + column);
  const auto gain = load<Columns>(layer.norm_gain + column);
  const int64_t first = (head_row * kWidth + warp * kWarpRows) * kWidth + column;
  Columns state[kWarpRows];
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) state[r] = load<Columns>(layer.state + first + r * kWidth);

  const bool fresh = position <= 0, has_token = length > 0;
  if (kFirst && team == 0) shared.qk[side][feature] = qk.advance(layer, fresh, has_token);
  const Gate gate = gate_inputs.gate();
  __syncthreads();
  if (side == 0) shared.v[team][feature] = v.advance(layer, fresh, has_token);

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
  shared.from_q[team][warp][lane] = from_q;
  shared.from_k[team][warp][lane] = from_k;
  __syncthreads();

  Columns delta = sum_over_warps(shared.from_k[team]);
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    delta[c] = k_factor * gate.beta * (shared.v[team][column + c] - decay * k_factor * delta[c]);
  }
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c) {
      if (has_token) state[r][c] = decay * state[r][c] + k_rows[r] * delta[c];
    }
    store(layer.next_state + first + r * kWidth, state[r]);
  }
  if (warp != 0) return;

  Columns o = sum_over_warps(shared.from_q[team]);
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) o[c] = q_factor * (decay * o[c] + q_dot_k * delta[c]);
  const float factor = norm_factor(dot(o, o), layer.epsilon);
  const Columns gates = unpack_bf16(z);
#pragma unroll
  for (int c = 0; c < kLaneColumns; ++c) {
    o[c] = has_token ? o[c] * factor * gain[c] * silu(gates[c]) : 0;
  }
  store(layer.y + head_row * kWidth + column, pack_bf16<kLaneColumns>(&o[0]));
}

// While the previous kernel ends. With many blocks, memory is busy enough without their states.
__device__ void prefetch_head(const Layer& layer, int head, bool with_state) {
  const int member = threadIdx.x % kTeamThreads;
  const int64_t sequence = blockIdx.y;
  if (member < 3 * kTaps) {
    const int side = member / kTaps, tap = member % kTaps;
    const int channel = (side * layer.key_heads + (side < 2 ? blockIdx.x : head)) * kWidth;
    const uint16_t* history = layer.conv_state + (sequence * kHistory + tap) * layer.conv_width();
    if (tap < kHistory) prefetch_to_l2(history + channel, 2 * kWidth);
    if (tap == kHistory) prefetch_to_l2(layer.conv_weight + channel * kTaps, 2 * kTaps * kWidth);
  } else if (member == kWarp) {
    prefetch_to_l2(layer.a_log + head);
    prefetch_to_l2(layer.dt_bias + head);
    prefetch_to_l2(layer.norm_gain, sizeof(float) * kWidth);
  }
  if (with_state && lane_index() == 0) {
    const int64_t row = (sequence * layer.value_heads + head) * kWidth + member / kWarp * kWarpRows;
    prefetch_to_l2(layer.state + row * kWidth, sizeof(float) * kWarpRows * kWidth);
  }
}

__global__ void __launch_bounds__(kMaxTeams* kTeamThreads) delta_decode_kernel(const Layer layer) {
  __shared__ Shared shared;
  const int teams = blockDim.x / kTeamThreads, group = layer.group();
  const int first_head = blockIdx.x * group + threadIdx.x / kTeamThreads;
  prefetch_head(layer, first_head, /*with_state=*/teams > 1);
  wait_for_previous_kernel();
  advance_head<true>(layer, shared, first_head);
  for (int i = teams; i < group; i += teams) advance_head<false>(layer, shared, first_head + i);
}

}  // namespace

void decode(const Layer& layer, const Gpu& gpu, Stream stream) {
  // With SMs to spare, a block takes two heads at once. Otherwise two small blocks share an SM, and
  // one loads while the other stores.
  const bool spare = layer.batch * layer.key_heads <= gpu.multiprocessors;
  const int teams = spare && layer.group() % kMaxTeams == 0 ? kMaxTeams : 1;
  launch_early(delta_decode_kernel, dim3(layer.key_heads, layer.batch), teams * kTeamThreads, 0,
               gpu, stream, layer);
}

}  // namespace thor_trt::gated_delta_net
