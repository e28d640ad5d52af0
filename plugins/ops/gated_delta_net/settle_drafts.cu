// Before a prefill: applies the drafts that the slot's last step left and its position accepts.
//
// A block takes one value head. Usually there are none, and it ends at once.
#include "ops/gated_delta_net/head_state.cuh"

namespace thor_trt::gated_delta_net {
namespace {

__device__ void shift_history(const Layer& layer, int64_t slot, int channel, int accepted) {
  uint16_t* rows = layer.next_conv_state + slot * layer.conv_rows() * layer.conv_width() + channel;
  for (int i = 0; i < kHistory; ++i) {
    rows[i * layer.conv_width()] = rows[(accepted + i) * layer.conv_width()];
  }
}

__global__ void __launch_bounds__(kHeadThreads) settle_drafts_kernel(const Layer layer) {
  __shared__ Records copy;
  const int head = blockIdx.x, sequence = blockIdx.y;
  wait_for_previous_kernel();
  const int64_t slot = slot_of(layer, sequence);
  if (slot == kNoSlot) return;
  Records& records = *Records::of(layer, slot, head);
  const int accepted = records.accepted(layer, layer.positions[sequence]);
  if (threadIdx.x < kWarp) {
    copy.fetch_header(records);
    copy.fetch_drafts(records, 0, accepted);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  if (threadIdx.x == 0) records.count = 0;
  if (!accepted) return;

  HeadState<1> state(layer, slot, head);
  state.replay(copy, accepted);
  state.store_next(layer);
  const int side = threadIdx.x / kWidth, feature = threadIdx.x % kWidth;
  if (head % layer.group() == 0) {
    const int key_head = side * layer.key_heads + head / layer.group();
    shift_history(layer, slot, key_head * kWidth + feature, accepted);
  }
  if (side == 0) {
    shift_history(layer, slot, (2 * layer.key_heads + head) * kWidth + feature, accepted);
  }
}

}  // namespace

void settle_drafts(const Layer& layer, const Gpu& gpu, Stream stream) {
  launch_early(settle_drafts_kernel, dim3(layer.value_heads, layer.batch), kHeadThreads, 0, gpu,
               stream, layer);
}

}  // namespace thor_trt::gated_delta_net
