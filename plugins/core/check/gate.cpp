#include "core/check/gate.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>

#include "core/check/trial.h"
#include "core/error.h"
#include "core/text.h"

namespace thor_trt {
namespace {

using State = Standing::State;

bool is_known_tactic(std::string_view name) {
  for (const Op* op : all_ops()) {
    for (const Tactic& tactic : op->tactics) {
      if (name == tactic.name) return true;
    }
  }
  return false;
}

struct Overrides {
  explicit Overrides(const Op& op) {
    const char* setting = std::getenv("THOR_TRT_TACTICS");
    for (std::string_view name : split(setting ? setting : "", ',')) {
      const bool ban = name[0] == '-';
      name.remove_prefix(ban);
      require(is_known_tactic(name), op.name, ": THOR_TRT_TACTICS names '", name,
              "'; the tactics are ",
              join(op.tactics, [](const Tactic& tactic) { return tactic.name; }));
      // An op with one tactic has nothing to choose from.
      if (op.tactics.size() > 1) (ban ? banned : forced).insert(name);
    }
  }

  bool forces(const Tactic& tactic) const { return forced.count(tactic.name); }
  bool leaves_out(const Tactic& tactic) const {
    return banned.count(tactic.name) || (!forced.empty() && !forces(tactic));
  }

  std::set<std::string_view> forced, banned;
};

Standing standing(const Node& node, const Tactic& tactic, const Gpu& gpu,
                  const Overrides& overrides) {
  if (tactic.only_by_name && !overrides.forces(tactic)) {
    return {&tactic, State::kUnavailable, "THOR_TRT_TACTICS does not name it"};
  }
  if (const char* reason = tactic.refusal(gpu)) return {&tactic, State::kUnavailable, reason};
  if (overrides.leaves_out(tactic)) {
    return {&tactic, State::kUnavailable, "THOR_TRT_TACTICS leaves it out"};
  }
  if (tactic.unproven && !overrides.forces(tactic)) {
    const std::optional<Verdict> verdict = find_verdict(node.op(), tactic);
    if (!verdict) return {&tactic, State::kUnchecked, "it has not been checked on this GPU"};
    if (!verdict->passed)
      return {&tactic, State::kFailed, "it failed its check: " + verdict->detail};
  }
  return {&tactic, State::kOffered, ""};
}

}  // namespace

std::vector<Standing> standings(const Node& node, const Gpu& gpu) {
  require_code(gpu);
  const Overrides overrides(node.op());
  std::vector<Standing> all;
  bool tuned = false;
  for (const Tactic& tactic : node.op().tactics) {
    Standing& one = all.emplace_back(standing(node, tactic, gpu, overrides));
    if (one.state != State::kOffered) continue;
    if (tactic.number == kPortableTactic && tuned && !overrides.forces(tactic)) {
      one = {&tactic, State::kSpare, "a tuned tactic is offered"};
    }
    tuned = true;
  }
  return all;
}

std::vector<const Tactic*> offered_tactics(const Node& node, const Gpu& gpu) {
  std::vector<const Tactic*> offered;
  const std::vector<Standing> all = standings(node, gpu);
  for (const Standing& one : all) {
    require(one.state != State::kUnchecked || !offered.empty(), node.op().name, ": tactic ",
            one.tactic->name,
            " has not been checked with this GPU, driver and library; run `thor-trt selftest`");
    if (one.state == State::kOffered) offered.push_back(one.tactic);
  }
  if (!offered.empty()) return offered;
  const auto why = [](const Standing& one) { return concat(one.tactic->name, ": ", one.reason); };
  throw Error(concat(node.op().name, ": no tactic runs on this GPU; ", join(all, why, "; ")));
}

void check_unchecked_tactics(const Node& node, const Gpu& gpu,
                             const std::function<void(const std::string&)>& warn) {
  static std::mutex mutex;
  static std::set<const Tactic*> reported;
  static std::string disabled;  // Once set, every further use of the GPU would hang or fail.
  const std::lock_guard lock(mutex);
  require(disabled.empty(), disabled);
  for (const Standing& one : standings(node, gpu)) {
    if (one.state != State::kUnchecked) continue;
    const Verdict verdict = judge(node, *one.tactic);
    try {
      store_verdict(node.op(), *one.tactic, verdict);
    } catch (const Error& error) {
      warn(error.what());
    }
    if (verdict.passed || device_answers()) continue;
    disabled =
        concat(node.op().name, ": tactic ", one.tactic->name, " left the GPU unusable for ",
               "this process: ", verdict.detail, "; run `thor-trt selftest`, then build again");
    throw Error(disabled);
  }
  for (const Standing& one : standings(node, gpu)) {
    if (one.state != State::kFailed || !reported.insert(one.tactic).second) continue;
    warn(concat(node.op().name, " does without tactic ", one.tactic->name, ", since ", one.reason));
  }
}

}  // namespace thor_trt
