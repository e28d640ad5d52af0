// Work takes one millisecond for each launch.
#include "core/stopwatch.h"

#include <cstdlib>

extern "C" int64_t thor_trt_fake_launch_count();

namespace thor_trt {

bool is_capturing(Stream) { return std::getenv("THOR_TRT_FAKE_CAPTURE"); }

float time_on_gpu(const std::function<void()>& enqueue, Stream) {
  const int64_t before = thor_trt_fake_launch_count();
  enqueue();
  return static_cast<float>(thor_trt_fake_launch_count() - before);
}

}  // namespace thor_trt
