// Dense attention on MXFP8 operands. They are exact in BF16, so it widens them for the BF16 core.
#pragma once

#include "device/packing/mxfp8.h"

namespace thor_trt::mxfp8_attention {

// Fills the tiles of `attention`.
void widen(const Mxfp8Operand (&operands)[kMxOperands], const Attention& attention, Stream stream);
std::vector<Tactic> tactics();

}  // namespace thor_trt::mxfp8_attention
