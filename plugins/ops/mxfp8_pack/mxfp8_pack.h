// BF16 Q, K and V to cuDNN's MXFP8 payloads and scales, in one launch.
#pragma once

#include "device/packing/mxfp8.h"

namespace thor_trt::mxfp8_pack {

struct Args {
  HeadLayout layout;
  HeadRows sources[kMxOperands];
  Mxfp8Operand targets[kMxOperands];
};

void launch_portable(const Args& args, Stream stream);
std::vector<Tactic> tactics();

}  // namespace thor_trt::mxfp8_pack
