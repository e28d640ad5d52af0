#include "fake_gpu.h"
#include "ops/video_conv/video_conv.h"

namespace thor_trt {
namespace {

// Of a ring, only `count` frames move.
void read(const video::Frames& frames, int count) {
  if (!frames.data) return;
  fake_gpu::read(frames.position, sizeof(int32_t));
  fake_gpu::read(frames.data, frames.bytes(), frames.bytes() / frames.slots * count);
}

void write(const video::Frames& frames, int count) {
  if (!frames.data) return;
  fake_gpu::read(frames.position, sizeof(int32_t));
  fake_gpu::write(frames.data, frames.bytes(), frames.bytes() / frames.slots * count);
}

void finish(const video::Output& out) {
  fake_gpu::count_launch();
  read(out.residual, out.residual.position ? out.frames : out.residual.slots);
  fake_gpu::read(out.gain, sizeof(float) * out.y.channels);
  write(out.sums, out.frames);
  write(out.y, out.frames);
}

}  // namespace

void video::activate(const Activate& args, const Gpu&, Stream) {
  read(args.x, args.out.frames);
  finish(args.out);
}

namespace video_conv {

void convolve_portable(const Conv& conv, const Gpu&, Stream) {
  const Kernel& kernel = conv.kernel;
  const int frames = (conv.frames - 1) * kernel.time_stride + kernel.time_taps;
  read(conv.x, conv.x.position ? frames : conv.x.slots);
  fake_gpu::read(conv.weight, weight_bytes(conv));
  fake_gpu::read(conv.bias, sizeof(float) * kernel.phases * conv.out.y.channels);
  finish(conv.out);
}

void convolve_sm90(const Conv& conv, const Gpu& gpu, Stream stream) {
  convolve_portable(conv, gpu, stream);
}

void convolve_sm110(const Conv& conv, const Gpu& gpu, Stream stream) {
  convolve_portable(conv, gpu, stream);
}

}  // namespace video_conv
}  // namespace thor_trt
