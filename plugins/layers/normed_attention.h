// The launches of Wan's attention. Each of Q, K and V is packed; the packing of Q and K
// also pools them for the choice of blocks. Then a core attends.
#pragma once

#include "core/workspace.h"
#include "layers/attention_contract.h"

namespace thor_trt {

// For an op with the attributes `heads`, `mode`, `epsilon`, `rope_theta` and `query_block`, and the
// ports of `check_mode` and `check_gains`. The caller sets the rows of Q, K and V, and where the
// result goes.
struct NormedAttention {
  NormedAttention(const Call& call, Format format, Workspace& workspace);
  void launch(AttentionCore attend, const Gpu& gpu, Stream stream) const;

  RopeTable rope;
  PackQueriesAndKeys pack;
  HeadRows values;
  Attention attention;
};

}  // namespace thor_trt
