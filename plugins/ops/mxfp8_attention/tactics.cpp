#include "layers/attention_tactics.h"
#include "ops/mxfp8_attention/mxfp8_attention.h"

namespace thor_trt::mxfp8_attention {
namespace {

Attention take(const Call& call, Workspace& workspace) {
  const Shape& like = call["like"].shape;
  return take_attention(workspace, head_layout(call, like),
                        static_cast<int32_t>(count_tokens(like)));
}

template <AttentionCore kAttend>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  Attention attention = take(call, workspace);
  attention.out = call.data<uint8_t>("y");
  widen({mxfp8_operand(call, 0), mxfp8_operand(call, 1), mxfp8_operand(call, 2)}, attention,
        stream);
  kAttend(attention, gpu, stream);
}

}  // namespace

std::vector<Tactic> tactics() {
  return attention_tactics([](const Attributes&) { return "bf16"; },
                           [](const Call& call, Workspace& workspace) { take(call, workspace); },
                           launch<attend_sm110>, launch<attend_sm90>, launch<attend_portable>);
}

}  // namespace thor_trt::mxfp8_attention
