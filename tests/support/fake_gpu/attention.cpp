#include "device/attention/attention.h"

#include "core/error.h"
#include "fake_gpu.h"
#include "ops/mxfp8_attention/mxfp8_attention.h"
#include "ops/mxfp8_pack/mxfp8_pack.h"
#include "ops/qk_norm_rope/qk_norm_rope.h"
#include "ops/vsa64_tile/vsa64_tile.h"
#include "ops/vsa_attention/vsa_attention.h"

namespace thor_trt {
namespace {

using namespace fake_gpu;

void read_rows(const HeadLayout& layout, const HeadRows& rows, int bytes = 2) {
  read(rows.data,
       (layout.batch - 1) * rows.batch_bytes + (rows.tokens - 1) * rows.row_bytes +
           (layout.heads - 1) * rows.head_bytes + (kHeadWidth - 1) * rows.channel_bytes + bytes,
       bytes * layout.elements(rows.tokens));
}

// Of four-byte values, `count` for each head.
int64_t head_bytes(const HeadLayout& layout, int64_t count) {
  return 4 * count * layout.batch * layout.heads;
}

int64_t choice_bytes(const HeadLayout& layout, const BlockChoice& choice, int queries, int keys) {
  return head_bytes(layout, int64_t{ceil_div(queries, choice.queries)} * ceil_div(keys, kKeyBlock));
}

void touch(const HeadLayout& layout, const Mxfp8Operand& operand, bool writes) {
  const int64_t scale_bytes = operand.tile_offset(layout.batch * layout.heads, 0);
  writes ? write(operand.payload, layout.elements(operand.tokens))
         : read(operand.payload, layout.elements(operand.tokens));
  writes ? write(operand.scales, scale_bytes) : read(operand.scales, scale_bytes);
}

}  // namespace

void fill_rope_table(const RopeTable& table, Stream) {
  count_launch();
  write(table.data, int64_t{4} * table.grid.tokens() * kHeadWidth);
}

void pack_queries_and_keys(const PackQueriesAndKeys& args, Stream) {
  count_launch();
  const HeadLayout& layout = args.layout;
  read_rows(layout, args.query.rows, args.query_row_scales ? 1 : 2);
  read(args.query_row_scales, int64_t{4} * layout.batch * args.query.rows.tokens);
  read_rows(layout, args.key.rows);
  write(args.query.tiles.scales, head_bytes(layout, args.query.tiles.padded_tokens));
  write(args.key.tiles.scales, head_bytes(layout, args.key.tiles.padded_tokens / kKeysPerScale));
  for (const auto& side : {args.query, args.key}) {
    read(side.gain, 2 * layout.heads * kHeadWidth);
    read(args.rope, int64_t{4} * side.rows.tokens * kHeadWidth);
    write(side.tiles.data, layout.bytes(side.tiles.padded_tokens));
    write(side.sums, 4 * layout.elements(side.tiles.padded_tokens / kKeyBlock * args.slices));
  }
  write(args.key_samples, 4 * layout.elements(kKeySampleParts));
}

void pack_tokens(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles, Stream) {
  count_launch();
  read_rows(layout, rows);
  read(tiles.scales, head_bytes(layout, 1));
  write(tiles.data, layout.bytes(tiles.padded_tokens));
}

void pack_values(const HeadLayout& layout, const HeadRows& rows, const HeadTiles& tiles,
                 ValueScales scales, Stream stream) {
  pack_tokens(layout, rows, tiles, stream);
  if (scales == ValueScales::kFindForEachBlock)
    write(tiles.scales, head_bytes(layout, tiles.padded_tokens / kKeyBlock));
}

void select_blocks(const PackQueriesAndKeys& packed, const BlockChoice& choice, Stream) {
  count_launch();
  read(choice.kept, 4);
  for (const auto& side : {packed.query, packed.key})
    read(side.sums,
         4 * packed.layout.elements(side.tiles.padded_tokens / kKeyBlock * packed.slices));
  write(choice.blocks,
        choice_bytes(packed.layout, choice, packed.query.rows.tokens, packed.key.rows.tokens));
}

void attend_portable(const Attention& attention, const Gpu&, Stream) {
  count_launch();
  const HeadLayout& layout = attention.layout;
  for (const auto& tiles : {attention.q, attention.k, attention.v}) {
    read(tiles.data, layout.bytes(tiles.padded_tokens));
  }
  const int64_t tiles = attention.grid.tiles();
  read(attention.q.scales, head_bytes(layout, attention.q.padded_tokens));
  read(attention.k.scales,
       head_bytes(layout, attention.k.padded_tokens / (tiles ? kTileTokens : kKeysPerScale)));
  read(attention.choice.blocks,
       tiles ? head_bytes(layout, tiles * tiles)
             : choice_bytes(layout, attention.choice, attention.queries, attention.keys));
  read(attention.gate, 2 * layout.elements(attention.queries));
  read(attention.coarse, 2 * layout.elements(tiles));
  write(attention.out, 2 * layout.elements(tiles ? attention.grid.tokens() : attention.queries));
  if (attention.out) return;
  const Matrix& out = attention.nvfp4.matrix;
  require(layout.format == Format::kE4m3 && !tiles && out.format == Format::kNvfp4 &&
              out.rows * out.columns == layout.elements(attention.queries),
          "this attention cannot write NVFP4");
  read(attention.nvfp4.bound, 4);
  write(out.data, out.rows * out.row_bytes());
  write(out.block_scales, out.block_scale_bytes());
  write(attention.nvfp4.head_scales, head_bytes(layout, attention.queries));
}

void join_head_scales(const Nvfp4Result& result, Stream) {
  count_launch();
  const Matrix& matrix = result.matrix;
  read(result.head_scales, 4 * matrix.rows * (matrix.columns / kHeadWidth));
  read(matrix.block_scales, matrix.block_scale_bytes());
  write(matrix.block_scales, matrix.block_scale_bytes());
  write(result.row_scales, 4 * matrix.rows);
}

void attend_sm90(const Attention& attention, const Gpu& gpu, Stream stream) {
  require(gpu.capability == 90 && attention.out, "Hopper's attention cannot run this");
  attend_portable(attention, gpu, stream);
}

void attend_sm110(const Attention& attention, const Gpu& gpu, Stream stream) {
  require(gpu.capability == 110, "Thor's attention cannot run here");
  attend_portable(attention, gpu, stream);
}

void qk_norm_rope::launch_portable(const Args& args, Stream) {
  count_launch();
  for (const uint8_t* gain : args.gains) read(gain, 2 * args.layout.heads * kHeadWidth);
  read(args.rope, int64_t{4} * args.x.tokens * kHeadWidth);
  read(args.x.data, args.layout.batch * args.x.batch_bytes);
  write(args.y, args.layout.batch * args.x.batch_bytes);
}

void mxfp8_pack::launch_portable(const Args& args, Stream) {
  count_launch();
  for (const HeadRows& source : args.sources) read_rows(args.layout, source);
  for (const Mxfp8Operand& target : args.targets) touch(args.layout, target, /*writes=*/true);
}

void mxfp8_attention::widen(const Mxfp8Operand (&operands)[kMxOperands], const Attention& attention,
                            Stream) {
  count_launch();
  for (const Mxfp8Operand& operand : operands) touch(attention.layout, operand, /*writes=*/false);
  for (const auto& tiles : {attention.q, attention.k, attention.v})
    write(tiles.data, attention.layout.bytes(tiles.padded_tokens));
}

void vsa64_tile::launch_portable(const Args& args, Stream) {
  count_launch();
  read(args.source_index, int64_t{4} * args.slots);
  for (int i = 0; i < args.operands; ++i) {
    read_rows(args.layout, args.sources[i]);
    write(args.targets[i], args.layout.bytes(args.slots));
  }
}

void vsa_attention::summarise(const Summary& summary, Stream) {
  count_launch();
  const HeadLayout& layout = summary.layout;
  for (int i = 0; i < kOperands; ++i) {
    read(summary.tiled[i], 2 * layout.elements(summary.grid.tiles() * kTileTokens));
    write(summary.means[i], 2 * layout.elements(summary.grid.tiles()));
  }
  write(summary.largest_values, head_bytes(layout, summary.grid.tiles()));
  write(summary.value_scales, head_bytes(layout, 1));
  write(summary.typical_key, head_bytes(layout, kHeadWidth));
}

void vsa_attention::round_tiles(const Summary& summary, const HeadTiles& q, const HeadTiles& k,
                                Stream) {
  count_launch();
  const HeadLayout& layout = summary.layout;
  for (int i : {0, kKey})
    read(summary.tiled[i], 2 * layout.elements(summary.grid.tiles() * kTileTokens));
  read(summary.typical_key, head_bytes(layout, kHeadWidth));
  for (const auto& tiles : {q, k}) write(tiles.data, layout.bytes(tiles.padded_tokens));
  write(q.scales, head_bytes(layout, q.padded_tokens));
  write(k.scales, head_bytes(layout, k.padded_tokens / kTileTokens));
}

void vsa_attention::select_tiles(const Summary& summary, const BlockChoice& choice, Stream) {
  count_launch();
  read(choice.kept, 4);
  for (int i : {0, 1}) read(summary.means[i], 2 * summary.layout.elements(summary.grid.tiles()));
  write(choice.blocks, head_bytes(summary.layout, summary.grid.tiles() * summary.grid.tiles()));
}

}  // namespace thor_trt
