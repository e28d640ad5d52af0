#include "layers/attention_tactics.h"
#include "layers/head_sources.h"
#include "layers/vsa_contract.h"
#include "ops/vsa64_tile/vsa64_tile.h"

namespace thor_trt::vsa64_tile {

std::vector<Tactic> tactics() {
  return packing_tactics([](const Call& call, const Gpu&, Workspace&, Stream stream) {
    Args args;
    args.layout = head_layout(call, call["query"].shape);
    args.operands = count_tiled(call.attributes);
    args.slots = static_cast<int32_t>(call["query"].shape[2]);
    for (int i = 0; i < args.operands; ++i) {
      args.sources[i] = head_sources::rows(call, i);
      args.targets[i] = call.data<uint8_t>(kTiledPorts[i]);
    }
    args.source_index = call.data<int32_t>("source_index");
    if (!args.source_index) args.grid = token_grid(call["x"].shape);
    launch_portable(args, stream);
  });
}

}  // namespace thor_trt::vsa64_tile
