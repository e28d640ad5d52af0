// The op and a newline. Then for each field its name, a NUL, a byte for its type, a signed 16-bit
// length and its data. As in TensorRT, the data is exactly as long as the type and length imply.
#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <string>

#include "targets.h"
#include "tensorrt/creator.h"
#include "tensorrt/log.h"

namespace fuzz {
namespace {

using namespace nvinfer1;

struct : ILogger, ILoggerFinder {
  ILogger* findLogger() override { return this; }
  void log(Severity, const char* message) noexcept override { reasons += *message != 0; }
  int reasons = 0;
} logger;

std::vector<char> take_bytes(std::string_view& text, size_t count) {
  std::vector<char> bytes(count);
  text.remove_prefix(text.copy(bytes.data(), count));
  return bytes;
}

IPluginCreatorV3One* find_creator(std::string_view op) {
  for (IPluginCreatorInterface* one : thor_trt::tensorrt::all_creators()) {
    auto* creator = static_cast<IPluginCreatorV3One*>(one);
    if (creator->getPluginName() == op) return creator;
  }
  return nullptr;
}

const PluginFieldCollection* saved_by(IPluginV3& plugin) {
  IPluginCapability* runtime = plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME);
  return static_cast<IPluginV3OneRuntime*>(runtime)->getFieldsToSerialize();
}

}  // namespace

bool accepts_fields(std::string_view text, bool at_run_time) {
  thor_trt::tensorrt::set_logger_finder(&logger);
  IPluginCreatorV3One* creator = find_creator(take(text, '\n'));
  if (!creator) return false;

  std::deque<std::string> names;
  std::vector<std::vector<char>> data;
  std::vector<PluginField> fields;
  while (!text.empty()) {
    names.emplace_back(take(text, '\0'));
    const std::vector<char> head = take_bytes(text, 3);
    const auto type = static_cast<PluginFieldType>(head[0] & 15);
    int16_t length;
    std::memcpy(&length, &head[1], sizeof length);
    const int width = type == PluginFieldType::kINT32 || type == PluginFieldType::kFLOAT32 ? 4 : 1;
    data.push_back(take_bytes(text, std::max<int>(length, 0) * width));
    fields.emplace_back(names.back().empty() ? nullptr : names.back().c_str(),
                        length < 0 ? head.data() + head.size() : data.back().data(), type, length);
  }
  const PluginFieldCollection given{static_cast<int32_t>(fields.size()), fields.data()};
  const TensorRTPhase phase = at_run_time ? TensorRTPhase::kRUNTIME : TensorRTPhase::kBUILD;
  logger.reasons = 0;
  const std::unique_ptr<IPluginV3> plugin(creator->createPlugin("layer", &given, phase));
  const PluginFieldCollection* saved = plugin ? saved_by(*plugin) : nullptr;
  expect(saved || logger.reasons > 0, "a refusal has a reason");
  if (!saved) return false;
  const std::unique_ptr<IPluginV3> loaded(
      creator->createPlugin("layer", saved, TensorRTPhase::kRUNTIME));
  expect(loaded && saved_by(*loaded), "what a plugin saves can be loaded");
  return true;
}

}  // namespace fuzz
