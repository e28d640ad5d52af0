#include "device/base/copy.h"

#include "fake_gpu.h"

namespace thor_trt {

void copy_unless_same(void* target, const void* source, int64_t bytes, const Gpu&, Stream) {
  if (target == source) return;
  fake_gpu::count_launch();
  fake_gpu::read(source, bytes);
  fake_gpu::write(target, bytes);
}

}  // namespace thor_trt
