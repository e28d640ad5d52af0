// Errors are exceptions inside the library. The C ABI and the adapter turn them into statuses.
#pragma once

#include <sstream>
#include <stdexcept>

namespace thor_trt {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(concat(message...));
}

}  // namespace thor_trt
