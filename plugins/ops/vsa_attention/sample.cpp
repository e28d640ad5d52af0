#include "layers/attention_sample.h"
#include "layers/vsa_contract.h"

namespace thor_trt {
namespace {

// A tile's tokens come first, and zeros fill the rest of its slots.
void clear_padding(Bytes& bytes, const TokenGrid& grid) {
  constexpr int64_t kSlotBytes = 2 * kHeadWidth, kTileBytes = kTileTokens * kSlotBytes;
  for (size_t i = 0; i < bytes.size() / kTileBytes; ++i) {
    const auto tile = bytes.begin() + i * kTileBytes;
    std::fill(tile + grid.tile(i % grid.tiles()).size() * kSlotBytes, tile + kTileBytes, 0);
  }
}

// It is sparse where the choice of tiles can be compared too.
Sample describe(const Attributes& attributes, Purpose purpose) {
  const Shape like = purpose == Purpose::kCheck ? Shape{2, 5, 7, 10, 8} : sample_grid(purpose, 8);
  const TokenGrid grid = token_grid(like);
  const Shape tiled{like[0], attributes.integer("heads"), grid.tiles() * kTileTokens, kHeadWidth};
  const int kept = attributes.integer("output_blocks") ? std::max(5, grid.tiles() / 10) : 0;
  Sample sample{{"like", like, Fill::constant(0)}, {"kept_blocks", {1}, Fill::constant(kept)}};
  for (const char* port : kTiledPorts) {
    const bool sharp = port == kTiledPorts[0] || port == kTiledPorts[1];
    sample.push_back({port, tiled, Fill::normal(1), [=](Bytes& bytes) {
                        if (sharp) sharpen_heads(bytes, tiled[1], tiled[2]);
                        clear_padding(bytes, grid);
                      }});
  }
  return sample;
}

}  // namespace

const Samples& vsa_attention_samples() {
  static const Samples samples{
      describe,
      {"heads=3;has_gate=1;output_blocks=1", "heads=3", "heads=5",
       "heads=3;precision=bf16;has_gate=1;output_blocks=1", "heads=3;precision=bf16"}};
  return samples;
}

}  // namespace thor_trt
