#include "device/quantise/quantise_rows.cuh"

namespace thor_trt {

void quantise_rows(const QuantiseRows& args, const Gpu& gpu, Stream stream) {
  using quantise_rows_parts::launch;
  if (args.out.format == Format::kBf16) return launch<Format::kBf16>(args, gpu, stream);
  if (args.out.format == Format::kE4m3) return launch<Format::kE4m3>(args, gpu, stream);
  launch<Format::kNvfp4>(args, gpu, stream);
}

}  // namespace thor_trt
