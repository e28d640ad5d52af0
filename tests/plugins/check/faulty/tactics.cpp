// Gives QkNormRope unproven tactics, all but one of them broken. The linker puts this op in the
// real one's place. THOR_TRT_FAULTS, such as "right,stuck", names those that claim to run.
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "core/device_memory.h"
#include "core/error.h"
#include "core/op.h"
#include "core/text.h"

using namespace thor_trt;

const Op& real_op() asm("__real__ZN8thor_trt15qk_norm_rope_opEv");
const Op& faulty_op() asm("__wrap__ZN8thor_trt15qk_norm_rope_opEv");

namespace {

enum Fault {
  kRight,
  kTooLarge,
  kDropsTile,
  kOverruns,
  kRefuses,
  kStuck,
  kStuckIfLarge,
  kHangsGpu,
  kCrashes,
  kLacksMemory
};
constexpr const char* kNames[] = {"right",   "too_large",   "drops_tile",     "overruns",
                                  "refuses", "stuck",       "stuck_if_large", "hangs_fake_gpu",
                                  "crashes", "lacks_memory"};

void launch_right(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  real_op().tactics.back().launch(call, gpu, workspace, stream);
  const Tensor& y = call["y"];
  if (FAKE_GPU) upload(y.data, download(call["x"].data, 2 * y.shape.volume()));  // Not just zeros.
}

template <Fault kFault>
void launch(const Call& call, const Gpu& gpu, Workspace& workspace, Stream stream) {
  require(kFault != kRefuses, "too much shared memory");
  require(kFault != kLacksMemory, "could not make room: out of memory");
  const bool stuck = kFault == kStuck || (kFault == kStuckIfLarge && call["x"].shape.rows() > 2000);
  while (stuck) std::this_thread::sleep_for(std::chrono::hours(1));
  if (kFault == kHangsGpu) setenv("THOR_TRT_FAKE_HANG", "1", 1);
  if (kFault == kCrashes) std::raise(SIGKILL);
  launch_right(call, gpu, workspace, stream);
  if (kFault == kRight) return;

  const Tensor& y = call["y"];
  Bytes bytes = download(y.data, 2 * y.shape.volume());
  if (kFault == kOverruns) bytes.push_back(0);
  if (kFault == kDropsTile) std::fill(bytes.end() - 2 * 64, bytes.end(), 0);
  for (size_t i = 0; kFault == kTooLarge && i < bytes.size(); i += 2) {
    // Nine units in the last place are 5% on average.
    const int bits = (bytes[i] | bytes[i + 1] << 8) + 9;
    bytes[i] = bits, bytes[i + 1] = bits >> 8;
  }
  upload(y.data, bytes);
}

template <Fault kFault>
Tactic tactic() {
  Tactic made = real_op().tactics.back();
  made.number = 100 + kFault;
  made.name = kNames[kFault];
  made.refusal = [](const Gpu&) -> const char* {
    const char* setting = std::getenv("THOR_TRT_FAULTS");
    const auto names = split(setting ? setting : "", ',');
    return std::count(names.begin(), names.end(), kNames[kFault]) ? nullptr : "it is switched off";
  };
  made.launch = launch<kFault>;
  made.unproven = true;
  return made;
}

}  // namespace

const Op& faulty_op() {
  static const Op op = [] {
    Op made = real_op();
    made.tactics.back().launch = launch_right;
    made.tactics.insert(
        made.tactics.begin(),
        {tactic<kTooLarge>(), tactic<kDropsTile>(), tactic<kOverruns>(), tactic<kRefuses>(),
         tactic<kStuck>(), tactic<kStuckIfLarge>(), tactic<kHangsGpu>(), tactic<kCrashes>(),
         tactic<kLacksMemory>(), tactic<kRight>()});
    return made;
  }();
  return op;
}
