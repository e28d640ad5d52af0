#include <initializer_list>

#include "fake_gpu.h"
#include "ops/gated_attention/kernels.h"

namespace thor_trt::gated_attention {
namespace {

using namespace fake_gpu;

int64_t cache_bytes(const Layer& layer) {
  return int64_t{2} * layer.batch * layer.key_heads * layer.capacity * kWidth;
}

int64_t pool_bytes(const Layer& layer) { return cache_bytes(layer) / layer.batch * layer.pool; }

int64_t partial_bytes(const Layer& layer, const Splits& splits) {
  return int64_t{sizeof(Partial)} * layer.batch * layer.tokens * layer.heads * splits.count;
}

void read_caches(const Layer& layer) {
  read(layer.query_gain, 4 * kWidth);
  for (const uint16_t* cache : {layer.keys, layer.values})
    read(cache, pool_bytes(layer), cache_bytes(layer));
}

void write_output(const Layer& layer) {
  write(layer.y, int64_t{2} * layer.batch * layer.tokens * layer.heads * kWidth);
}

}  // namespace

void copy_cache(const Layer& layer, const uint16_t* from, uint16_t* to, const Gpu&, Stream) {
  count_launch();
  read(from, cache_bytes(layer));
  write(to, cache_bytes(layer));
}

void append_to_caches(const Layer& layer, const Gpu&, Stream) {
  count_launch();
  read(layer.x, int64_t{2} * layer.batch * layer.tokens * layer.x_columns());
  read(layer.key_gain, 4 * kWidth);
  read(layer.lengths, 4 * layer.batch);
  read(layer.positions, 4 * layer.batch);
  read(layer.slots, 4 * layer.batch);
  for (uint16_t* cache : {layer.keys, layer.values})
    write(cache, pool_bytes(layer), cache_bytes(layer) / layer.capacity * layer.tokens);
}

void attend_in_rows(const Layer& layer, const Splits& splits, const Gpu&, Stream) {
  count_launch();
  read_caches(layer);
  splits.count > 1 ? write(splits.partials, partial_bytes(layer, splits)) : write_output(layer);
}

void attend_in_rows_sm90(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream) {
  attend_in_rows(layer, splits, gpu, stream);
}

void attend_in_rows_sm110(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream) {
  attend_in_rows(layer, splits, gpu, stream);
}

void merge_rows(const Layer& layer, const Splits& splits, const Gpu&, Stream) {
  count_launch();
  read(splits.partials, partial_bytes(layer, splits));
  write_output(layer);
}

void attend_in_splits(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream) {
  append_to_caches(layer, gpu, stream);
  read_caches(layer);
  write(splits.partials, partial_bytes(layer, splits));
}

void merge_splits(const Layer& layer, const Splits& splits, const Gpu& gpu, Stream stream) {
  merge_rows(layer, splits, gpu, stream);
}

}  // namespace thor_trt::gated_attention
