#include "layers/attention_tactics.h"
#include "layers/head_sources.h"
#include "ops/mxfp8_pack/mxfp8_pack.h"

namespace thor_trt::mxfp8_pack {

std::vector<Tactic> tactics() {
  return packing_tactics([](const Call& call, const Gpu&, Workspace&, Stream stream) {
    Args args;
    args.layout = head_layout(call, call.inputs[0].shape);
    for (int i = 0; i < kMxOperands; ++i) {
      args.sources[i] = head_sources::rows(call, i);
      args.targets[i] = mxfp8_operand(call, i);
    }
    launch_portable(args, stream);
  });
}

}  // namespace thor_trt::mxfp8_pack
