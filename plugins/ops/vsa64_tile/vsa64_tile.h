// target[batch, head, slot] = source[batch, token of that slot, head], or zeros.
#pragma once

#include "core/op.h"
#include "device/attention/attention.h"

namespace thor_trt::vsa64_tile {

constexpr int kBlockSlots = 16;  // Of one head, per thread block.

constexpr int kMaxOperands = 4;

struct Args {
  HeadLayout layout;
  int32_t operands = 0, slots = 0;
  HeadRows sources[kMaxOperands];
  uint8_t* targets[kMaxOperands] = {};
  const int32_t* source_index = nullptr;  // Without one, the tokens follow from the grid.
  TokenGrid grid;
};

void launch_portable(const Args& args, Stream stream);
std::vector<Tactic> tactics();

}  // namespace thor_trt::vsa64_tile
