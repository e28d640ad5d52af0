// The tactics differ only in the core that attends.
#include "layers/attention_tactics.h"
#include "layers/normed_attention.h"
#include "ops/sparse_attention/sparse_attention.h"

namespace thor_trt::sparse_attention {
namespace {

void reserve(const Call& call, Workspace& workspace) {
  NormedAttention(call, precision(call.attributes), workspace);
}

template <AttentionCore kAttend>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  NormedAttention steps(call, precision(call.attributes), workspace);
  const char* keys = key_source(call.attributes);
  steps.pack.query.rows = head_rows(call, "x", "query_offset");
  steps.pack.key.rows = head_rows(call, keys, "key_offset");
  steps.values = head_rows(call, keys, "value_offset");
  steps.attention.out = call.data<uint8_t>("y");
  steps.launch(kAttend, gpu, stream);
}

}  // namespace

std::vector<Tactic> tactics() {
  return attention_tactics(precision_name, reserve, launch<attend_sm110>, launch<attend_sm90>,
                           launch<attend_portable>);
}

}  // namespace thor_trt::sparse_attention
