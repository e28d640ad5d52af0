#include "layers/attention_tactics.h"
#include "ops/qk_norm_rope/qk_norm_rope.h"

namespace thor_trt::qk_norm_rope {
namespace {

RopeTable take_table(const Call& call, Workspace& workspace) {
  const TokenGrid grid = token_grid(call["x"].shape);
  return {grid, call.attributes.real("rope_theta"),
          workspace.take<float>(int64_t{grid.tokens()} * kHeadWidth)};
}

void launch(const Call& call, const Gpu&, Workspace& workspace, Stream stream) {
  const RopeTable table = take_table(call, workspace);
  fill_rope_table(table, stream);
  Args args{head_layout(call, call["x"].shape),
            head_rows(call, "x", "query_offset"),
            {call.attributes.integer("query_offset"), call.attributes.integer("key_offset")},
            {call.data<uint8_t>("query_gain"), call.data<uint8_t>("key_gain")},
            call.attributes.real("epsilon"),
            table.data,
            call.data<uint8_t>("y")};
  args.x.data = call.data<uint8_t>("x");
  launch_portable(args, stream);
}

}  // namespace

std::vector<Tactic> tactics() {
  return {{kPortableTactic, "portable", refuses_before_ampere,
           [](const Attributes&) { return "bf16"; },
           [](const Call& call, Workspace& workspace) { take_table(call, workspace); }, launch}};
}

}  // namespace thor_trt::qk_norm_rope
