// One tactic, which takes the recurrent kernel for a decode step and the chunked ones for more.
#include "core/workspace.h"
#include "device/base/copy.h"
#include "ops/gated_delta_net/gated_delta_net.h"
#include "ops/gated_delta_net/kernels.h"

namespace thor_trt::gated_delta_net {
namespace {

const char* arithmetic(const Attributes&) { return "bf16"; }

bool is_step(const Call& call) {
  return call["x"].shape[1] <= 1 + call.attributes.integer("max_drafts");
}

Chunks take_chunks(const Call& call, Workspace& workspace) {
  const Shape& x = call["x"].shape;
  const int64_t count = is_step(call) ? 0 : x[0] * ceil_div(x[1], kChunkTokens);
  return {workspace.take<KeyChunk>(count * call.attributes.integer("key_heads")),
          workspace.take<Mixing>(count * call.attributes.integer("value_heads"))};
}

void reserve(const Call& call, Workspace& workspace) { take_chunks(call, workspace); }

Layer describe(const Call& call) {
  const Shape& x = call["x"].shape;
  Layer layer;
  layer.batch = static_cast<int32_t>(x[0]);
  layer.pool = static_cast<int32_t>(call["state"].shape[0]);
  layer.tokens = static_cast<int32_t>(x[1]);
  layer.key_heads = call.attributes.integer("key_heads");
  layer.value_heads = call.attributes.integer("value_heads");
  layer.max_drafts = call.attributes.integer("max_drafts");
  layer.x_columns = x[2];
  layer.gates_columns = call["gates"].shape[2];
  layer.epsilon = call.attributes.real("epsilon");
  layer.x = call.data<uint16_t>("x");
  layer.gates = call.data<uint16_t>("gates") + call.attributes.integer("gates_offset");
  layer.conv_weight = call.data<uint16_t>("conv_weight");
  layer.conv_state = call.data<uint16_t>("conv_state");
  layer.a_log = call.data<float>("a_log");
  layer.dt_bias = call.data<float>("dt_bias");
  layer.norm_gain = call.data<float>("norm_gain");
  layer.state = call.data<float>("state");
  layer.lengths = call.data<int32_t>("lengths");
  layer.positions = call.data<int32_t>("positions");
  layer.slots = call.data<int32_t>("slots");
  layer.y = call.data<uint16_t>("y");
  layer.next_conv_state = call.data<uint16_t>("next_conv_state");
  layer.next_state = call.data<float>("next_state");
  layer.records = call.data<float>("next_records");
  return layer;
}

void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  Layer layer = describe(call);
  if (layer.slots) {
    copy_unless_same(layer.next_conv_state, layer.conv_state, 2 * call["conv_state"].shape.volume(),
                     gpu, stream);
    copy_unless_same(layer.next_state, layer.state, 4 * call["state"].shape.volume(), gpu, stream);
    layer.conv_state = layer.next_conv_state;
    layer.state = layer.next_state;
  }
  if (layer.records) {
    const float* records = call.data<float>("records");
    copy_unless_same(layer.records, records, 4 * call["records"].shape.volume(), gpu, stream);
  }
  if (is_step(call)) return decode(layer, gpu, stream);
  if (layer.records) settle_drafts(layer, gpu, stream);
  const Chunks chunks = take_chunks(call, workspace);
  prepare_chunks(layer, chunks, gpu, stream);
  scan_chunks(layer, chunks, gpu, stream);
  finish(layer, stream);
}

}  // namespace

std::vector<Tactic> tactics() {
  return {{kPortableTactic, "portable", refuses_before_ampere, arithmetic, reserve, launch}};
}

}  // namespace thor_trt::gated_delta_net
