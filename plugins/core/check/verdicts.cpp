#include "core/check/verdicts.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>

#include "core/device_memory.h"
#include "core/error.h"

namespace thor_trt {
namespace {

constexpr size_t kMaxDetail = 1000, kMaxFileBytes = 4096;
constexpr std::string_view kPassed = "passed: ", kFailed = "failed: ";

std::mutex mutex;
std::map<std::string, Verdict> known;  // By path.

uint64_t fnv1a(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (uint8_t byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

std::string cache_folder() {
  for (const auto& [variable, below] : {std::pair{"THOR_TRT_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "/thor-trt"},
                                        {"HOME", "/.cache/thor-trt"}}) {
    const char* value = std::getenv(variable);
    if (value && *value) return concat(value, below);
  }
  return "";
}

std::string versioned_name(const Tactic& tactic) {
  return tactic.library_version ? concat(tactic.name, '.', tactic.library_version()) : tactic.name;
}

std::string path_of(const Op& op, const Tactic& tactic) {
  return concat(verdict_folder(), '/', op.name, '.', versioned_name(tactic));
}

// One more line follows, which starts with kPassed or kFailed.
std::string heading(const Op& op, const Tactic& tactic) {
  return concat("thor-trt verdict, format 1\n", verdict_subject(), '\n', op.name, ' ',
                versioned_name(tactic), '\n');
}

bool is_unprintable(char letter) { return letter < ' ' || letter > '~'; }

std::optional<Verdict> read_file(const std::string& path, const std::string& heading) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return {};  // To open a pipe would hang.
  std::string text(kMaxFileBytes, '\0');
  std::ifstream file(path, std::ios::binary);
  text.resize(file.read(text.data(), text.size()).gcount());
  return text.size() < kMaxFileBytes ? parse_verdict(text, heading) : std::nullopt;
}

// Readers see the old file or the new one. Returns why it failed, or nothing.
std::string write_file(const std::filesystem::path& path, const std::string& text) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  if (error) return error.message();
  const std::string draft = concat(path.string(), '.', getpid(), ".tmp");
  std::ofstream file(draft, std::ios::binary);
  file << text;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return "";
  const std::string reason = std::strerror(errno);
  std::remove(draft.c_str());
  return reason;
}

}  // namespace

std::optional<Verdict> parse_verdict(std::string_view text, std::string_view heading) {
  if (text.size() <= heading.size() || text.substr(0, heading.size()) != heading) return {};
  if (text.back() != '\n') return {};
  text = text.substr(heading.size(), text.size() - heading.size() - 1);
  if (std::any_of(text.begin(), text.end(), is_unprintable)) return {};
  for (std::string_view word : {kPassed, kFailed}) {
    if (text.substr(0, word.size()) != word) continue;
    return {{word == kPassed, std::string(text.substr(word.size()))}};
  }
  return {};
}

std::string verdict_subject() {
  const int capability = current_gpu().capability;
  return concat(device_identity(), ", capability ", capability / 10, '.', capability % 10,
                ", build ", kBuildId);
}

std::string verdict_folder() {
  const std::string cache = cache_folder();
  return cache.empty() ? "" : concat(cache, "/verdicts/", std::hex, fnv1a(verdict_subject()));
}

std::optional<Verdict> find_verdict(const Op& op, const Tactic& tactic) {
  const std::string path = path_of(op, tactic);
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(path); found != known.end()) return found->second;
  const std::optional<Verdict> stored = read_file(path, heading(op, tactic));
  if (stored) known[path] = *stored;
  return stored;
}

void store_verdict(const Op& op, const Tactic& tactic, Verdict verdict) {
  std::string& detail = verdict.detail;
  detail.resize(std::min(detail.size(), kMaxDetail));
  std::replace_if(detail.begin(), detail.end(), is_unprintable, ' ');
  const std::string path = path_of(op, tactic);
  const std::string text =
      concat(heading(op, tactic), verdict.passed ? kPassed : kFailed, detail, '\n');
  const std::lock_guard lock(mutex);
  known[path] = verdict;
  const std::string problem = cache_folder().empty() ? "HOME is not set" : write_file(path, text);
  require(problem.empty(), "cannot store the verdict ", path, ": ", problem,
          "; set THOR_TRT_CACHE_DIR to a folder that can be written");
}

}  // namespace thor_trt
