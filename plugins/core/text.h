// Splitting and joining lists in attribute text, environment variables and messages.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace thor_trt {

// Leaves out empty pieces.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    if (end > start) pieces.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return pieces;
}

template <class Items, class Name>
std::string join(const Items& items, Name name, const char* separator = ", ") {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : separator).append(name(item));
  return text;
}

}  // namespace thor_trt
