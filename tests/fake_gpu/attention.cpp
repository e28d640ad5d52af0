#include "device/attention.h"

#include "core/error.h"
#include "fake_gpu.h"

namespace thor_trt {
namespace {

using namespace fake_gpu;

void read_rows(const HeadLayout& layout, const HeadRows& rows) {
  const int64_t last_row = int64_t{layout.batch} * rows.tokens - 1;
  read(rows.data, last_row * rows.row_bytes + 2 * layout.heads * kHeadWidth);
}

int64_t choice_bytes(const HeadLayout& layout, const HeadTiles& q, const HeadTiles& k) {
  return int64_t{4} * layout.batch * layout.heads * (q.padded_tokens / kQueryBlock) *
         (k.padded_tokens / kKeyBlock);
}

}  // namespace

void fill_rope_table(const RopeTable& table, Stream) {
  count_launch();
  write(table.data, int64_t{4} * table.frames * table.height * table.width * kHeadWidth);
}

void pack_queries_and_keys(const PackQueriesAndKeys& args, Stream) {
  count_launch();
  const HeadLayout& layout = args.layout;
  for (const auto& side : {args.query, args.key}) {
    read_rows(layout, side.rows);
    read(side.gain, 2 * layout.heads * kHeadWidth);
    read(args.rope, int64_t{4} * side.rows.tokens * kHeadWidth);
    write(side.tiles.data, layout.bytes(side.tiles.padded_tokens));
    write(side.tiles.scales, 4 * layout.heads);
    write(side.sums, 4 * layout.elements(side.tiles.padded_tokens / kKeyBlock));
  }
  write(args.key_samples, 4 * layout.elements(kKeySampleParts));
}

void pack_values(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles, Stream) {
  count_launch();
  read_rows(layout, rows);
  write(tiles.data, layout.bytes(tiles.padded_tokens));
  write(tiles.scales, 4 * layout.elements(tiles.padded_tokens / kKeyBlock) / kHeadWidth);
}

void select_blocks(const PackQueriesAndKeys& packed, const BlockChoice& choice, Stream) {
  count_launch();
  read(choice.kept, 4);
  write(choice.blocks, choice_bytes(packed.layout, packed.query.tiles, packed.key.tiles));
}

void attend_portable(const Attention& attention, const Gpu&, Stream) {
  count_launch();
  const HeadLayout& layout = attention.layout;
  for (const auto& tiles : {attention.q, attention.k, attention.v}) {
    read(tiles.data, layout.bytes(tiles.padded_tokens));
  }
  read(attention.choice.blocks, choice_bytes(layout, attention.q, attention.k));
  write(attention.out, 2 * layout.elements(attention.queries));
}

void attend_sm90(const Attention& attention, const Gpu& gpu, Stream stream) {
  require(gpu.capability == 90, "Hopper's attention cannot run here");
  attend_portable(attention, gpu, stream);
}

}  // namespace thor_trt
