// A stand-in for TensorRT that drives one plugin through its life cycle. It shares no code with the
// product and reaches it only through dlopen. tests/support/trt_driver.py writes its job files.
#pragma once

#include <NvInferRuntime.h>

#include <iosfwd>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace host {

using namespace nvinfer1;
using PluginPointer = std::unique_ptr<IPluginV3>;
using Tensors = std::vector<PluginTensorDesc>;

inline void expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what + " failed");
}

struct Field {
  std::string name;
  PluginFieldType type{};
  int32_t length = 0;
  std::vector<char> bytes;

  bool operator==(const Field& other) const {
    return name == other.name && type == other.type && length == other.length &&
           bytes == other.bytes;
  }
};

// What TensorRT would keep for one profile.
struct Choice {
  int32_t tactic = 0;
  size_t workspace_bytes = 0;
};

// "name type length hex", with "-" for no bytes.
Field read_field(std::istream& line);
void write_field(std::ostream& stream, const Field& field);
std::vector<Field> copy_fields(const PluginFieldCollection* collection);

// "bfloat16:1x9x64,int32:1".
Tensors read_tensors(std::istream& line);
void write_tensors(std::ostream& stream, const Tensors& tensors);
size_t bytes_of(const PluginTensorDesc& tensor);

// The plugin library, opened as IPluginRegistry::loadLibrary would.
class Session {
 public:
  Session(const std::string& library, const std::string& op);

  // Frees its copy of the fields before it returns, as the parser does.
  PluginPointer create(const std::vector<Field>& fields, TensorRTPhase phase) const;
  // Takes ownership of what `call` returned, and checks its identity.
  PluginPointer adopt(IPluginV3* plugin, const std::string& call) const;
  // -1 unless the GPU is the fake one.
  int64_t launch_count() const;

 private:
  void* library_;
  IPluginCreatorV3One* creator_ = nullptr;
};

IPluginV3OneBuild& build_of(IPluginV3& plugin);
IPluginV3OneRuntime& runtime_of(IPluginV3& plugin);

// Both read a job and print what happened, a fact a line. Those of `build` are the plan.
void build(const Session& session, std::istream& job);
void run(const Session& session, std::istream& job);

// Calls of operator new so far, the plugin library's included.
int64_t allocation_count();

}  // namespace host
