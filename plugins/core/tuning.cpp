#include "core/tuning.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "core/check/gate.h"
#include "core/error.h"
#include "core/stopwatch.h"

namespace thor_trt {
namespace {

constexpr int kRounds = 4, kLaunchesPerRound = 3;
constexpr float kMargin = 0.98f;  // A later tactic must win by more than noise.

using Tactics = std::vector<const Tactic*>;

std::string case_name(const Node& node, const Gpu& gpu, const Tactics& tactics,
                      const std::vector<Tensor>& inputs) {
  const Shape& first = inputs[0].shape;
  std::string name =
      concat(node.op().name, node.attributes().to_text(), ' ', gpu.capability, ' ',
             gpu.multiprocessors, ' ', std::ceil(std::log2(first.rows() + 0.0)), ' ', first[-1]);
  for (size_t i = 1; i < inputs.size(); ++i) name += concat(inputs[i].shape);
  for (const Tactic* tactic : tactics) name += concat(' ', tactic->number);
  return name;
}

// The tactics take turns, since the GPU's clock drifts. The first round also loads their code.
const Tactic* race(const Tactics& tactics, const std::function<void(const Tactic&)>& launch,
                   Stream stream) {
  std::vector<float> times(tactics.size(), INFINITY);
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < tactics.size(); ++i) {
      const auto enqueue = [&] {
        for (int count = 0; count < kLaunchesPerRound; ++count) launch(*tactics[i]);
      };
      times[i] = std::min(times[i], time_on_gpu(enqueue, stream));
    }
  }
  size_t best = 0;
  for (size_t i = 1; i < tactics.size(); ++i) {
    if (times[i] < kMargin * times[best]) best = i;
  }
  return tactics[best];
}

}  // namespace

const Tactic& fastest_tactic(const Node& node, const std::vector<Tensor>& inputs,
                             const std::vector<Tensor>& outputs, void* workspace,
                             int64_t workspace_bytes, Stream stream) {
  const Gpu gpu = current_gpu();
  const Tactics offered = offered_tactics(node, gpu);
  const std::string_view arithmetic = offered[0]->arithmetic(node.attributes());
  Tactics rivals;
  for (const Tactic* tactic : offered) {
    if (offered.size() > 1 && tactic->arithmetic(node.attributes()) == arithmetic &&
        node.workspace_bytes(*tactic, inputs) <= workspace_bytes) {
      rivals.push_back(tactic);
    }
  }
  if (rivals.empty()) rivals = {offered[0]};
  for (const Tactic* tactic : rivals) {
    if (tactic->prepare && !is_capturing(stream)) node.prepare(*tactic, inputs);
  }
  if (rivals.size() == 1) return *rivals[0];

  static std::mutex mutex;  // Also keeps two races from disturbing each other.
  static std::map<std::string, const Tactic*> winners;
  const std::lock_guard lock(mutex);
  const std::string name = case_name(node, gpu, rivals, inputs);
  if (const auto known = winners.find(name); known != winners.end()) return *known->second;
  if (is_capturing(stream)) return *rivals[0];
  const auto launch = [&](const Tactic& tactic) {
    node.launch(tactic, inputs, outputs, workspace, workspace_bytes, stream);
  };
  return *(winners[name] = race(rivals, launch, stream));
}

}  // namespace thor_trt
