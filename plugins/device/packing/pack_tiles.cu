#include "device/packing/pack_tiles.cuh"

namespace thor_trt {

void pack_tokens(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles,
                 Stream stream) {
  launch_kernel(pack_tokens_kernel<Bf16Heads<>>, pack_grid(layout, tiles), kPackThreads, 0, stream,
                Bf16Heads<>{rows}, tiles);
}

void pack_values(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles,
                 ValueScales scales, Stream stream) {
  const auto kernel = layout.format == Format::kE4m3
                          ? pack_values_kernel<Format::kE4m3, Bf16Heads<>>
                          : pack_values_kernel<Format::kBf16, Bf16Heads<>>;
  launch_kernel(kernel, pack_grid(layout, tiles), kPackThreads, 0, stream, Bf16Heads<>{rows}, tiles,
                scales);
}

}  // namespace thor_trt
