// Whether a tactic matched `portable`, stored for each GPU, driver and build of the library.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/op.h"

namespace thor_trt {

struct Verdict {
  bool passed = false;
  std::string detail;  // One line.
};

// A hash of the ops' object code, so it is the same in the kernel and the plugin library.
extern const char kBuildId[];

// The current GPU, its driver and this build, in one line.
std::string verdict_subject();

// Under THOR_TRT_CACHE_DIR, or else the user's cache folder. Empty if there is no such folder.
std::string verdict_folder();

// Of a file's text, which must be `heading` and one more line.
std::optional<Verdict> parse_verdict(std::string_view text, std::string_view heading);

// A file that is damaged, or is for another format or subject, counts as none.
// A verdict that has been found is not read again.
std::optional<Verdict> find_verdict(const Op& op, const Tactic& tactic);

// Throws Error if the file cannot be written. The verdict then still holds in this process.
void store_verdict(const Op& op, const Tactic& tactic, Verdict verdict);

}  // namespace thor_trt
