#include "device/quantise/quantise_rows.cuh"

namespace thor_trt {

void quantise_rows_sm110(const QuantiseRows& args, const Gpu& gpu, Stream stream) {
  if (args.out.format != Format::kNvfp4) return quantise_rows(args, gpu, stream);
  quantise_rows_parts::launch<Format::kNvfp4, Fp4Rounding::kHardware>(args, gpu, stream);
}

}  // namespace thor_trt
