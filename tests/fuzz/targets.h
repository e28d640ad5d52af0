// Each target says whether it accepted its input. It aborts if what it accepted is unsound.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace fuzz {

// The first byte names the target: 'n' for a node, 'v' for a verdict, and 'b' or 'r' for a plugin's
// fields at build time or run time.
bool accepts(std::string_view input);

bool accepts_fields(std::string_view input, bool at_run_time);

inline void expect(bool condition, const char* property) {
  if (condition) return;
  std::fprintf(stderr, "broken: %s\n", property);
  std::abort();
}

// Removes what comes before the first `end`, and gives it.
inline std::string_view take(std::string_view& text, char end) {
  const std::string_view piece = text.substr(0, text.find(end));
  text.remove_prefix(std::min(text.size(), piece.size() + 1));
  return piece;
}

}  // namespace fuzz
