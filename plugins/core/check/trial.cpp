#include "core/check/trial.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <future>
#include <iomanip>
#include <thread>

#include "core/check/comparison.h"
#include "core/error.h"
#include "core/stopwatch.h"

namespace thor_trt {
namespace {

constexpr int64_t kGuardBytes = 4096;
constexpr uint8_t kPoison = 0xff;  // NaN in FP32, BF16 and E4M3.
constexpr int kTimedLaunches = 5;

int64_t bytes_of(const Tensor& tensor) { return tensor.shape.volume() * dtype_bytes(tensor.dtype); }

// A launch whose every buffer starts as NaN, and lies between guards.
class GuardedLaunch {
 public:
  GuardedLaunch(const Node& node, const Tactic& tactic, const std::vector<HostTensor>& inputs)
      : node_(node), tactic_(tactic) {
    for (const HostTensor& input : inputs) {
      inputs_.push_back({take(input.bytes.size()), input.dtype, input.shape});
      upload(inputs_.back().data, input.bytes);
    }
    outputs_ = node.describe_outputs(inputs_);
    for (Tensor& output : outputs_) output.data = take(bytes_of(output));
    workspace_bytes_ = node.workspace_bytes(tactic, inputs_);
    workspace_ = take(workspace_bytes_);
  }

  void prepare() const { node_.prepare(tactic_, inputs_); }

  void enqueue() const {
    node_.launch(tactic_, inputs_, outputs_, workspace_, workspace_bytes_, nullptr);
  }

  std::vector<HostTensor> run() const {
    prepare();
    enqueue();
    const Bytes intact(kGuardBytes, kPoison);
    for (const auto& [memory, bytes] : buffers_) {
      require(download(memory.get(), kGuardBytes) == intact &&
                  download(memory.get() + kGuardBytes + bytes, kGuardBytes) == intact,
              "it wrote outside its buffers");
    }
    std::vector<HostTensor> results;
    for (const Tensor& output : outputs_) {
      results.push_back({output.dtype, output.shape, download(output.data, bytes_of(output))});
    }
    return results;
  }

 private:
  void* take(int64_t bytes) {
    buffers_.emplace_back(allocate_filled(bytes + 2 * kGuardBytes, kPoison), bytes);
    return buffers_.back().first.get() + kGuardBytes;
  }

  const Node node_;
  const Tactic& tactic_;
  std::vector<std::pair<std::shared_ptr<uint8_t>, int64_t>> buffers_;
  std::vector<Tensor> inputs_, outputs_;
  void* workspace_;
  int64_t workspace_bytes_;
};

double patience() {
  const char* setting = std::getenv("THOR_TRT_CHECK_SECONDS");
  if (!setting || !*setting) return 30;
  char* end = nullptr;
  const double seconds = std::strtod(setting, &end);
  require(!*end && seconds > 0 && seconds <= 1e6, "THOR_TRT_CHECK_SECONDS is '", setting,
          "'; it must be a positive number");
  return seconds;
}

// `body` must own all that it uses, since it may outlive its caller.
template <class Body>
auto within_patience(Body body) {
  const std::chrono::duration<double> limit(patience());
  std::packaged_task<decltype(body())()> task([body = std::move(body), device = current_device()] {
    select_device(device);
    return body();
  });
  auto result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(limit) != std::future_status::ready) {
    thread.detach();
    throw Error(concat("it gave no answer in ", limit.count(), " s"));
  }
  thread.join();
  return result.get();
}

// All of one case that can fail through no fault of the tactic.
struct Trial {
  Trial(const Node& node, const Tactic& tactic)
      : inputs(draw_inputs(node, Purpose::kCheck)),
        expected(run_once(node, node.tactic(kPortableTactic), inputs)),
        launch(node, tactic, inputs) {}

  const std::vector<HostTensor> inputs, expected;
  const GuardedLaunch launch;
};

std::vector<Node> cases_for(const Node& node) {
  std::vector<Node> cases = cases_of(node.op());
  for (const Node& one : cases) {
    if (one.attributes().to_text() == node.attributes().to_text()) return cases;
  }
  cases.push_back(node);
  return cases;
}

}  // namespace

Verdict judge(const Node& node, const Tactic& tactic) {
  const std::vector<Node> cases = cases_for(node);
  double worst = 0;
  for (const Node& one : cases) {
    std::shared_ptr<const Trial> trial;
    try {
      trial =
          within_patience([one, &tactic] { return std::make_shared<const Trial>(one, tactic); });
    } catch (const Error& error) {
      throw Error(concat("could not run portable to check ", tactic.name, ": ", error.what()));
    }
    try {
      // The second launch finds what the first left in the workspace.
      const auto both =
          within_patience([trial] { return std::array{trial->launch.run(), trial->launch.run()}; });
      for (const std::vector<HostTensor>& actual : both) {
        worst = std::max(worst, require_match(one, tactic, trial->inputs, actual, trial->expected));
      }
    } catch (const Error& error) {
      // CUDA's words for a shortage, which says nothing about the tactic.
      if (std::strstr(error.what(), "out of memory")) throw;
      return {false, concat(error.what(), ", with ", one.attributes().to_text())};
    }
  }
  return {true, concat(cases.size(), cases.size() == 1 ? " case" : " cases", ", error ", std::fixed,
                       std::setprecision(4), worst)};
}

bool device_answers() {
  try {
    within_patience(wait_for_device);
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::vector<HostTensor> run_once(const Node& node, const Tactic& tactic,
                                 const std::vector<HostTensor>& inputs) {
  return GuardedLaunch(node, tactic, inputs).run();
}

float milliseconds_of(const Node& node, const Tactic& tactic) {
  const GuardedLaunch launch(node, tactic, draw_inputs(node, Purpose::kTime));
  launch.prepare();
  float best = INFINITY;
  for (int i = 0; i < kTimedLaunches; ++i) {
    best = std::min(best, time_on_gpu([&] { launch.enqueue(); }, nullptr));
  }
  return best;
}

}  // namespace thor_trt
