// y <- rms_norm(y) gain silu(z) for each head, in place, and the convolution's next state.
//
// A thread owns the 16 columns of a row that one warp of the scan wrote. The state is advanced
// here because by now nothing reads the old one.
#include <algorithm>

#include "ops/gated_delta_net/layer.cuh"

namespace thor_trt::gated_delta_net {
namespace {

constexpr int kThreads = 256, kVector = 8;

__device__ void advance_conv_state(const Layer& layer, int64_t sequence, int length, int channel) {
  const int64_t slot = slot_of(layer, sequence);
  if (slot == kNoSlot) return;
  const int64_t first = slot * layer.conv_rows() * layer.conv_width() + channel;
  Words<4> rows[kHistory] = {};
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    const int token = length - kHistory + i;
    if (token >= 0) {
      rows[i] =
          load<Words<4>>(layer.x + (sequence * layer.tokens + token) * layer.x_columns + channel);
    } else if (layer.positions[sequence] > 0) {
      rows[i] = load<Words<4>>(layer.conv_state + first + (length + i) * layer.conv_width());
    }
  }
#pragma unroll
  for (int i = 0; i < kHistory; ++i) {
    store(layer.next_conv_state + first + i * layer.conv_width(), rows[i]);
  }
}

__global__ void __launch_bounds__(kThreads) finish_kernel(const Layer layer) {
  // The last rows go first, while the scan's stores are still in L2.
  const int64_t index = int64_t{gridDim.x - 1 - blockIdx.x} * kThreads + threadIdx.x;
  const int64_t sequence = blockIdx.y;
  const int length = true_length(layer, sequence);
  if (index * kVector < layer.conv_width()) {
    advance_conv_state(layer, sequence, length, index * kVector);
  }

  const uint32_t head_row = index / kWidthTiles, heads = layer.value_heads;
  const int token = head_row / heads, feature = index % kWidthTiles * kTileEdge;
  const int column = head_row % heads * kWidth + feature;
  const int64_t row = sequence * layer.tokens + token;
  uint16_t* y = layer.y + row * layer.value_heads * kWidth + column;
  Words<kTileEdge / 2> stored{}, ordered, z{};
  if (token < length) {
    stored = load<Words<kTileEdge / 2>>(y);
    z = load<Words<kTileEdge / 2>>(layer.x + row * layer.x_columns + layer.conv_width() + column);
  }
#pragma unroll
  for (int i = 0; i < kTileEdge / 2; ++i) ordered[i / 2 + i % 2 * 4] = stored[i];

  auto o = unpack_bf16(ordered);
  float squares = 0;
#pragma unroll
  for (int c = 0; c < kTileEdge; ++c) squares += o[c] * o[c];
  const float factor = norm_factor(sum_over_lanes<kWidthTiles>(squares), layer.epsilon);
  const auto gain = load<Floats<kTileEdge>>(layer.norm_gain + feature), gates = unpack_bf16(z);
#pragma unroll
  for (int c = 0; c < kTileEdge; ++c) o[c] *= factor * gain[c] * silu(gates[c]);
  if (token < layer.tokens) store(y, pack_bf16<kTileEdge>(&o[0]));
}

}  // namespace

void finish(const Layer& layer, Stream stream) {
  const int64_t threads = std::max<int64_t>(int64_t{layer.tokens} * layer.value_heads * kWidthTiles,
                                            layer.conv_width() / kVector);
  launch_kernel(finish_kernel, dim3(ceil_div(threads, kThreads), layer.batch), kThreads, 0, stream,
                layer);
}

}  // namespace thor_trt::gated_delta_net
