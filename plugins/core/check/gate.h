// Which of an op's tactics are offered on a GPU.
#pragma once

#include <functional>

#include "core/node.h"

namespace thor_trt {

struct Standing {
  // kUnavailable: the GPU cannot run it, or THOR_TRT_TACTICS leaves it out.
  // kSpare: `portable`, where a tuned tactic is offered.
  enum class State { kOffered, kSpare, kUnchecked, kFailed, kUnavailable };

  const Tactic* tactic;
  State state;
  std::string reason;  // Why it is not offered.
};

// Of each of the node's tactics, best first. An unproven tactic needs a verdict that it passed.
// THOR_TRT_TACTICS overrides this: "portable,sm90" offers just those, and "-sm90" bans one.
std::vector<Standing> standings(const Node& node, const Gpu& gpu);

// The tuned tactics that are offered, best first, or else `portable`. Never empty. It runs nothing:
// a tactic without a verdict is an Error unless a better one is offered, so that `portable` never
// stands in unnoticed.
std::vector<const Tactic*> offered_tactics(const Node& node, const Gpu& gpu);

// Judges the tactics that have no verdict, in this process: only for while an engine is built.
// `warn` hears of each that has failed, now or before. Throws Error if one disables the GPU.
void check_unchecked_tactics(const Node& node, const Gpu& gpu,
                             const std::function<void(const std::string&)>& warn);

}  // namespace thor_trt
