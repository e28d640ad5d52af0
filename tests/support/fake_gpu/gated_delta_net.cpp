#include "fake_gpu.h"
#include "ops/gated_delta_net/kernels.h"

namespace thor_trt::gated_delta_net {
namespace {

using namespace fake_gpu;

int64_t rows(const Layer& layer) { return int64_t{layer.batch} * layer.tokens; }

int64_t chunk_count(const Layer& layer) { return int64_t{layer.batch} * layer.chunks(); }

int64_t y_bytes(const Layer& layer) { return 2 * rows(layer) * layer.value_heads * kWidth; }

void read_inputs(const Layer& layer) {
  read(layer.x, 2 * rows(layer) * layer.x_columns);
  read(layer.gates, 2 * ((rows(layer) - 1) * layer.gates_columns + 2 * layer.value_heads),
       4 * rows(layer) * layer.value_heads);
  read(layer.conv_weight, 2 * kTaps * layer.conv_width());
  read(layer.a_log, 4 * layer.value_heads);
  read(layer.dt_bias, 4 * layer.value_heads);
  read(layer.lengths, 4 * layer.batch);
  read(layer.positions, 4 * layer.batch);
  read(layer.slots, 4 * layer.batch);
}

void advance_state(const Layer& layer) {
  const int64_t bytes = int64_t{4} * layer.value_heads * kWidth * kWidth;
  read(layer.state, layer.pool * bytes, layer.batch * bytes);
  write(layer.next_state, layer.pool * bytes, layer.batch * bytes);
}

void touch_records(const Layer& layer, int drafts) {
  if (!layer.records) return;
  const int64_t row_bytes = int64_t{4} * layer.value_heads * kWidth;
  const int64_t extent = layer.pool * layer.record_rows() * row_bytes;
  const int64_t used = layer.batch * (8 * layer.value_heads + 2 * drafts * row_bytes);
  read(layer.records, extent, used);
  write(layer.records, extent, used);
}

}  // namespace

void settle_drafts(const Layer& layer, const Gpu&, Stream) {
  count_launch();
  touch_records(layer, 0);
}

void prepare_chunks(const Layer& layer, const Chunks& chunks, const Gpu&, Stream) {
  count_launch();
  read_inputs(layer);
  write(chunks.keys, chunk_count(layer) * layer.key_heads * sizeof(KeyChunk));
  write(chunks.mixings, chunk_count(layer) * layer.value_heads * sizeof(Mixing));
}

void scan_chunks(const Layer& layer, const Chunks& chunks, const Gpu&, Stream) {
  count_launch();
  read(chunks.keys, chunk_count(layer) * layer.key_heads * sizeof(KeyChunk));
  read(chunks.mixings, chunk_count(layer) * layer.value_heads * sizeof(Mixing));
  advance_state(layer);
  write(layer.y, y_bytes(layer));
}

void finish(const Layer& layer, Stream) {
  count_launch();
  const int64_t conv_bytes = int64_t{2} * kHistory * layer.conv_width();
  const int64_t pool_bytes = int64_t{2} * layer.pool * layer.conv_rows() * layer.conv_width();
  read(layer.norm_gain, 4 * kWidth);
  read(layer.conv_state, pool_bytes, layer.batch * conv_bytes);
  write(layer.next_conv_state, pool_bytes, layer.batch * conv_bytes);
  if (layer.tokens > 1 + layer.max_drafts) read(layer.y, y_bytes(layer));
  write(layer.y, y_bytes(layer));
}

void decode(const Layer& layer, const Gpu&, Stream stream) {
  read_inputs(layer);
  advance_state(layer);
  touch_records(layer, layer.tokens - 1);
  finish(layer, stream);
}

}  // namespace thor_trt::gated_delta_net
