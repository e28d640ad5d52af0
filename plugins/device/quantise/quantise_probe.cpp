// Lets tests and benchmarks reach the activation quantiser alone. Not part of the C ABI.
#include "core/guarded.h"
#include "device/quantise/quantise.h"

using namespace thor_trt;

// `modulation` is null for no norm, or FP32 [2, 2, columns]: a table and its addend, each with a
// shift and a scale row.
extern "C" int thor_trt_internal_quantise_nvfp4(const uint8_t* x, int64_t rows, int32_t columns,
                                                const float* modulation, float epsilon,
                                                uint8_t* codes, uint8_t* block_scales,
                                                float* row_scales, int in_hardware, void* stream) {
  return guarded([&] {
    QuantiseRows args;
    args.x = x;
    args.out = {Format::kNvfp4, rows, columns, codes, block_scales};
    args.row_scales = row_scales;
    if (modulation) {
      args.norm.kind = LayerNorm::Kind::kModulated;
      args.norm.epsilon = epsilon;
      args.norm.shift = {modulation, modulation + 2 * columns, 0, rows};
      args.norm.scale = {modulation + columns, modulation + 3 * columns, 0, rows};
    }
    (in_hardware ? quantise_rows_sm110 : quantise_rows)(args, current_gpu(), stream);
  });
}
