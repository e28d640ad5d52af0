// A token of each sequence, and its drafts: d = beta (v - decay S^T k); S <- decay S + k d^T;
// o = S^T q.
//
// A block holds one value head's S in registers. It is fast because S is read and written once,
// and both products use the old S and so share one reduction: o = decay S^T q + (k . q) d. S first
// takes the last call's accepted drafts, and is stored after the first token. The drafts go on in
// registers, through the same code, and leave (decay, k, d) in the records. Warp t works out token
// t's output.
//
// A key head's part of the convolution's state belongs to one block, which takes its value heads in
// turn, or to one cluster, whose blocks share them out. With SMs to spare, a cluster also cuts each
// head's columns into two parts, and the first part's block gathers o for its norm.
#include <algorithm>

#include "device/base/pipeline.cuh"
#include "ops/gated_delta_net/step_window.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kLargestGroup = 4, kMaxTokens = 1 + kMaxDrafts;
static_assert(kMaxTokens <= kHeadWarps);

// A token's L2 norms are applied to the sums, not to q and k.
struct alignas(kChunkBytes) Norms {
  float k, q, q_dot_k;
};

struct alignas(8) Strengths {
  float decay, beta;
};

template <int kTokens, int kParts>
struct Shared {
  using WarpSums = typename HeadState<kParts>::Columns[kHeadWarps][kWarp];
  static constexpr int kTurns = kTokens > 1 ? 2 : 1;  // With two, a token needs one barrier.

  Records records;
  StepWindow<kTokens> window;
  alignas(kChunkBytes) float convolved[kFields][kTokens][kWidth];
  WarpSums from_q[kTurns], from_k[kTurns];
  Norms norms[kTokens];
  Strengths gates[kTokens];
  alignas(kChunkBytes) float outputs[kParts > 1 ? kTokens : 1][kWidth];
  Barrier gathered;
};

__device__ float dot(const Features& a, const Features& b) {
  float sum = 0;
#pragma unroll
  for (int c = 0; c < kLaneFeatures; ++c) sum = fmaf(a[c], b[c], sum);
  return sum_over_lanes<kWarp>(sum);
}

template <int kColumns>
__device__ Floats<kColumns> sum_over_warps(const Floats<kColumns> (&parts)[kHeadWarps][kWarp]) {
  Floats<kColumns> total{};
#pragma unroll
  for (int warp = 0; warp < kHeadWarps; ++warp) {
    const Floats<kColumns> part = parts[warp][lane_index()];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) total[c] += part[c];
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

// These two give warp t of the first part's block all of token t's o. A barrier across the cluster
// would wait for the state's stores.
template <int kTokens, int kParts, class Columns>
__device__ void send(Shared<kTokens, kParts>& shared, const Columns& o, int length) {
#if __CUDA_ARCH__ >= 900
  const int t = threadIdx.x / kWarp;
  if (kParts == 1 || t >= length) return;
  const uint32_t first_part = cute::block_rank_in_cluster() / kParts * kParts;
  const float* place = shared.outputs[t] + HeadState<kParts>::column();
#pragma unroll
  for (int c = 0; c < HeadState<kParts>::kColumns; ++c) {
    cute::store_shared_remote(__float_as_uint(o[c]), shared_address(place + c),
                              shared_address(&shared.gathered), first_part);
  }
#endif
}

template <int kTokens, int kParts, class Columns>
__device__ Features receive(Shared<kTokens, kParts>& shared, const Columns& o, int length) {
  if constexpr (kParts == 1) {
    return o;
  } else {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) shared.gathered.arrive_expecting(length * sizeof(shared.outputs[0]));
    shared.gathered.wait(0);
#endif
    return load<Features>(shared.outputs[threadIdx.x / kWarp] + lane_index() * kLaneFeatures);
  }
}

// Takes `state` through token `t`, if `advances`. Warp t keeps the token's delta and output.
template <int kTokens, int kParts, class Columns>
__device__ void apply_rule(Shared<kTokens, kParts>& shared, HeadState<kParts>& state, int t,
                           bool advances, Columns& own_delta, Columns& o) {
  const int warp = threadIdx.x / kWarp, turn = t % shared.kTurns;
  const auto& k = shared.convolved[kK][t];
  shared.from_q[turn][warp][lane_index()] = state.times(shared.convolved[kQ][t]);
  shared.from_k[turn][warp][lane_index()] = state.times(k);
  __syncthreads();

  const Norms norms = shared.norms[t];
  const auto [decay, beta] = shared.gates[t];
  const auto v = load<Columns>(shared.convolved[kV][t] + state.column());
  Columns delta = sum_over_warps(shared.from_k[turn]);
#pragma unroll
  for (int c = 0; c < state.kColumns; ++c) {
    delta[c] = norms.k * beta * fmaf(-decay * norms.k, delta[c], v[c]);
  }
  if (advances) state.update(decay, k, delta);
  if (warp != t) return;
  own_delta = delta;
  o = sum_over_warps(shared.from_q[turn]);
#pragma unroll
  for (int c = 0; c < state.kColumns; ++c) {
    o[c] = norms.q * fmaf(decay, o[c], norms.q_dot_k * delta[c]);
  }
}

// Copies the convolution's inputs and the drafts from `begin` to `end`. Each warp has one job,
// since a step's time is that of the longest chain of instructions.
template <int kTokens, int kParts>
__device__ void fetch(const Layer& layer, Shared<kTokens, kParts>& shared, const Channels& at,
                      int first_field, int begin, int end, bool with_tokens) {
  const int warp = threadIdx.x / kWarp;
  if (warp < kFields) {
    if (warp >= first_field) {
      shared.window.fetch_history(layer, at, warp, with_tokens ? 0 : kHistory + begin,
                                  kHistory + end);
    }
  } else if (warp == kFields) {
    if (layer.records) {
      const Records& records = *Records::of(layer, at.slot, at.head);
      if (with_tokens) shared.records.fetch_header(records);
      shared.records.fetch_drafts(records, begin, end);
    }
  } else if (const int field = warp - kFields - 1;
             with_tokens && field >= first_field && field < kFields) {
    shared.window.fetch_tokens(layer, at, field, end + 1);
  }
  commit_copies();
}

// Warp t takes token t's q and k. The warps take v and the gates from the other end.
template <int kTokens, int kParts>
__device__ void convolve(Shared<kTokens, kParts>& shared, int first_field, int accepted, int length,
                         const Gate& gate) {
  const int feature = lane_index() * kLaneFeatures;
  if (const int t = threadIdx.x / kWarp; first_field == kQ && t < length) {
    const Features q = shared.window.convolve(kQ, accepted, t),
                   k = shared.window.convolve(kK, accepted, t);
    store(shared.convolved[kQ][t] + feature, q);
    store(shared.convolved[kK][t] + feature, k);
    const Norms norms{rsqrtf(dot(k, k) + kL2Epsilon), rsqrtf(dot(q, q) + kL2Epsilon), dot(q, k)};
    if (lane_index() == 0) shared.norms[t] = norms;
  }
  if (const int t = kHeadWarps - 1 - threadIdx.x / kWarp; t < length) {
    store(shared.convolved[kV][t] + feature, shared.window.convolve(kV, accepted, t));
    if (lane_index() == 0) shared.gates[t] = {exp2f(gate.log2_decay), gate.beta};
  }
}

// The first head also convolves q and k. It only guesses the slot, so that its loads wait for no
// other, and corrects it. If that was wrong it changes nothing else, and returns false. It likewise
// guesses that the last step had no more drafts than this one.
template <bool kCluster, int kTokens, int kParts>
__device__ bool advance_head(const Layer& layer, Shared<kTokens, kParts>& shared, Channels& at,
                             int first_field) {
  const int warp = threadIdx.x / kWarp, feature = lane_index() * kLaneFeatures;
  const int sequence = blockIdx.y, tokens = kTokens > 1 ? layer.tokens : 1;
  const int64_t first_row = int64_t{sequence} * tokens;
  const bool shares_state = kCluster && first_field == kQ;  // That of q's and k's convolution.

  // Every load is issued before any is used.
  HeadState<kParts> state(layer, at.slot, at.head);
  const int given_length = layer.lengths[sequence], position = layer.positions[sequence];
  const int given_slot = layer.slots ? layer.slots[sequence] : sequence;
  const int gate_token = kHeadWarps - 1 - warp;
  GateInputs gate_inputs;
  if (gate_token < tokens) gate_inputs = GateInputs(layer, first_row + gate_token, at.head);
  fetch(layer, shared, at, first_field, 0, tokens - 1, /*with_tokens=*/true);

  const int length = min(max(given_length, 0), tokens);
  const int64_t true_slot = layer.slots ? slot_or_none(layer, given_slot, given_length) : sequence;
  const Gate gate = gate_token < tokens ? gate_inputs.gate() : Gate{};
  wait_for_copies<0>();
  __syncthreads();
  if (true_slot != at.slot) {
    at.slot = true_slot;
    return false;
  }

  int accepted = layer.records ? shared.records.accepted(layer, position) : 0;
  if (position <= 0) accepted = -1;  // Nothing that the slot holds counts.
  if (accepted >= tokens) {
    fetch(layer, shared, at, first_field, tokens - 1, accepted, /*with_tokens=*/false);
    wait_for_copies<0>();
    __syncthreads();
  }
  if (shares_state) arrive_in_cluster();  // This block has read what the others overwrite.
  convolve(shared, first_field, accepted, length, gate);
  const int stored_field = kHeadWarps - 2 - warp;
  if (!shares_state && stored_field >= first_field && stored_field < kFields) {
    shared.window.store_state(layer, at, stored_field, accepted, length);
  }
  __syncthreads();

  Words<kLaneFeatures / 2> z{};
  Features gain{};
  if (warp < tokens) {
    z = load<Words<kLaneFeatures / 2>>(layer.x + (first_row + warp) * layer.x_columns +
                                       layer.conv_width() + at.head * kWidth + feature);
    gain = load<Features>(layer.norm_gain + feature);
  }
  if (accepted < 0) state.clear();
  state.replay(shared.records, accepted);
  typename HeadState<kParts>::Columns delta{}, part{};
  if (length) apply_rule(shared, state, 0, true, delta, part);
  state.store_next(layer);
#pragma unroll 1
  for (int t = 1; kTokens > 1 && t < length; ++t) {
    apply_rule(shared, state, t, t + 1 < length, delta, part);
  }

  if (shares_state) wait_for_cluster();
  send(shared, part, length);
  const bool is_first_part = blockIdx.x % kParts == 0;
  Records* const records = Records::of(layer, at.slot, at.head);
  if (kTokens > 1 && warp > 0 && warp < length) {
    const int column = state.column();
    Records::Draft& draft = records->drafts[warp - 1];
    store(draft.delta + column, delta);
    store(draft.k + column, load<decltype(delta)>(shared.convolved[kK][warp] + column));
    if (is_first_part && lane_index() == 0) records->decays[warp - 1] = shared.gates[warp].decay;
  }
  if (!is_first_part) return true;
  if (warp < tokens) {
    const Features gates = unpack_bf16(z);
#pragma unroll
    for (int c = 0; c < kLaneFeatures; ++c) gain[c] *= silu(gates[c]);
    Features o = receive(shared, part, length);
    const float factor = norm_factor(dot(o, o), layer.epsilon);
#pragma unroll
    for (int c = 0; c < kLaneFeatures; ++c) o[c] = warp < length ? o[c] * factor * gain[c] : 0;
    store(layer.y + ((first_row + warp) * layer.value_heads + at.head) * kWidth + feature,
          pack_bf16<kLaneFeatures>(&o[0]));
  }
  if (layer.records && threadIdx.x == kHeadThreads - 1) {
    store(records, Floats<2>{max(position, 0) + 1.0f, length - 1.0f});
  }
  const int own_field = at.head == at.key_head * layer.group() ? kQ : kV;
  if (shares_state && stored_field >= own_field && stored_field < kFields) {
    shared.window.store_state(layer, at, stored_field, accepted, length);
  }
  return true;
}

// Before the wait, when the previous kernel might still write `slots`. It is within the pool.
__device__ int64_t guess_slot(const Layer& layer) {
  return layer.slots ? min(max(__ldcv(layer.slots + blockIdx.y), 0), layer.pool - 1) : blockIdx.y;
}

// While the previous kernel ends. With many blocks, memory is busy enough without their states.
__device__ void prefetch_head(const Layer& layer, const Channels& at, bool with_state) {
  const int member = threadIdx.x, drafts = layer.tokens - 1;
  const int rows = kHistory + drafts;  // Of the convolution's state. Its weights come after.
  if (member < kFields * (rows + 1)) {
    const int field = member % kFields, row = member / kFields;
    if (row < rows) prefetch_to_l2(layer.conv_state + at.state_row(layer, field, row), 2 * kWidth);
    const uint16_t* weights = layer.conv_weight + at.first(layer, field) * kTaps;
    if (row == rows) prefetch_to_l2(weights, 2 * kTaps * kWidth);
  } else if (member == 2 * kWarp) {
    prefetch_to_l2(layer.a_log + at.head);
    prefetch_to_l2(layer.dt_bias + at.head);
    prefetch_to_l2(layer.norm_gain, sizeof(float) * kWidth);
  } else if (member == 3 * kWarp && layer.records) {
    prefetch_to_l2(Records::of(layer, at.slot, at.head), sizeof(float) * (1 + 2 * drafts) * kWidth);
  }
  if (with_state && lane_index() == 0) {
    const int64_t row =
        (at.slot * layer.value_heads + at.head) * kWidth + HeadState<1>::first_row();
    prefetch_to_l2(layer.state + row * kWidth, sizeof(float) * kWarpRows * kWidth);
  }
}

// `members` blocks share each key head, for each part.
template <bool kCluster, int kTokens, int kParts>
__global__ void __launch_bounds__(kHeadThreads, 2)
    delta_decode_kernel(const Layer layer, int members) {
  auto& shared = *dynamic_shared<Shared<kTokens, kParts>>();
  const int group = layer.group(), member = blockIdx.x / kParts;
  const int head = kParts > 1 ? member : member * group / members;
  const int heads = kParts > 1 ? 1 : (member + 1) * group / members - head;
  Channels at{guess_slot(layer), head / group, head};
  if (blockIdx.x % kParts == 0) prefetch_head(layer, at, /*with_state=*/kCluster);
#if __CUDA_ARCH__ >= 900
  if (kParts > 1 && threadIdx.x == 0) {
    shared.gathered.init(1);
    cutlass::arch::fence_barrier_init();
  }
#endif
  wait_for_previous_kernel();
  while (at.head < head + heads && at.slot != kNoSlot) {
    if (at.head > head) __syncthreads();  // The fetches overwrite the last head's inputs.
    at.head += advance_head<kCluster>(layer, shared, at, kParts > 1 || at.head == head ? kQ : kV);
  }
#pragma unroll 1
  for (int t = 0; at.slot == kNoSlot && t < layer.tokens; ++t) {
    const int64_t row = int64_t{blockIdx.y} * layer.tokens + t;
    uint16_t* y = layer.y + (row * layer.value_heads + head) * kWidth;
#pragma unroll 1
    for (int i = threadIdx.x; i < heads * kWidth; i += kHeadThreads) y[i] = 0;
  }
}

template <bool kCluster, int kTokens, int kParts>
void launch(const Layer& layer, int members, const Gpu& gpu, Stream stream) {
  const dim3 blocks(layer.key_heads * members * kParts, layer.batch);
  launch_early(delta_decode_kernel<kCluster, kTokens, kParts>, Grid(blocks, members * kParts),
               kHeadThreads, sizeof(Shared<kTokens, kParts>), gpu, stream, layer, members);
}

template <int kTokens>
void choose_blocks(const Layer& layer, const Gpu& gpu, Stream stream) {
  // With SMs to spare, a head's time is that of its state through one SM. Otherwise two blocks
  // share an SM, and one loads while the other stores.
  const int group = layer.group(), spare = gpu.multiprocessors / (layer.batch * layer.key_heads);
  if (gpu.capability >= 90 && group <= kLargestGroup) {
    if (spare > 2 * group) return launch<true, kTokens, 2>(layer, group, gpu, stream);
    const int in_one_wave = 2 * gpu.multiprocessors / (layer.batch * layer.key_heads);
    const int members = in_one_wave >= group ? group : std::min(in_one_wave, 2);
    if (members > 1) return launch<true, kTokens, 1>(layer, members, gpu, stream);
  }
  launch<false, kTokens, 1>(layer, 1, gpu, stream);
}

}  // namespace

void decode(const Layer& layer, const Gpu& gpu, Stream stream) {
  (layer.tokens == 1 ? choose_blocks<1> : choose_blocks<kMaxTokens>)(layer, gpu, stream);
}

}  // namespace thor_trt::gated_delta_net
