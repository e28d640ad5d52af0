// tiles = payload * 2^(scale - 127), in BF16.
#include "device/packing/pack_tiles.cuh"
#include "ops/mxfp8_attention/mxfp8_attention.h"

namespace thor_trt::mxfp8_attention {
namespace {

__device__ float ue8m0_to_float(uint32_t byte) {
  return byte ? __uint_as_float(byte << 23) : 0x1p-127f;
}

template <bool kAlongSequence>
struct Mxfp8Heads {
  Mxfp8Operand operand;
  int heads, tokens;

  __device__ EightChannels operator()(int batch, int head, int token, int channel) const {
    if (token >= tokens) return {};
    const int batch_head = batch * heads + head;
    const auto bytes =
        load<Words<2>>(operand.payload + operand.payload_offset(batch_head, token, channel));
    const uint8_t* scales = operand.scales + operand.tile_offset(batch_head, token);
    float values[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const int at =
          kAlongSequence ? operand.in_tile(channel + c, token) : operand.in_tile(token, channel);
      values[c] = e4m3_to_float(bytes[c / 4] >> c % 4 * 8) * ue8m0_to_float(scales[at]);
    }
    return pack_bf16<8>(values);
  }
};

}  // namespace

void widen(const Mxfp8Operand (&operands)[kMxOperands], const Attention& attention, Stream stream) {
  const HeadLayout& layout = attention.layout;
  for (int i = 0; i < kMxValue; ++i) {
    const HeadTiles& tiles = i == 0 ? attention.q : attention.k;
    launch_kernel(pack_tokens_kernel<Mxfp8Heads<false>>, pack_grid(layout, tiles), kPackThreads, 0,
                  stream, Mxfp8Heads<false>{operands[i], layout.heads, attention.keys}, tiles);
  }
  launch_kernel(pack_values_kernel<Format::kBf16, Mxfp8Heads<true>>, pack_grid(layout, attention.v),
                kPackThreads, 0, stream,
                Mxfp8Heads<true>{operands[kMxValue], layout.heads, attention.keys}, attention.v,
                ValueScales::kGivenForEachHead);
}

}  // namespace thor_trt::mxfp8_attention
