#include "tensorrt/fields.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace thor_trt::tensorrt {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldCollection;
using Type = nvinfer1::PluginFieldType;

constexpr int32_t kFormatVersion = 1;  // Raise it when the saved fields change their meaning.
constexpr const char* kVersionField = "format_version";
constexpr const char* kAttributesField = "attributes";
constexpr const char* kTacticField = "default_tactic";
constexpr const char* kGrantsField = "workspace_grants";
constexpr const char* kBuildField = "library_build";

template <class T>
T read_scalar(const PluginField& field) {
  require(field.length == 1, field.name, " has ", field.length, " values; give it one");
  T value;
  std::memcpy(&value, field.data, sizeof value);  // Nothing promises that it is aligned.
  return value;
}

// The parser counts a final NUL in the length; TensorRT's Python API does not.
std::string read_text(const PluginField& field) {
  const char* text = static_cast<const char*>(field.data);
  return {text, std::find(text, text + std::max(field.length, 0), '\0')};
}

AttributeValue read_value(const PluginField& field) {
  switch (field.type) {
    case Type::kINT32:
      return read_scalar<int32_t>(field);
    case Type::kFLOAT32:
      return read_scalar<float>(field);
    case Type::kCHAR:
      return read_text(field);
    default:
      throw Error(concat(field.name, " must be a 32-bit integer, a 32-bit float or a string"));
  }
}

Type type_of(const AttributeValue& value) {
  if (std::holds_alternative<int32_t>(value)) return Type::kINT32;
  return std::holds_alternative<float>(value) ? Type::kFLOAT32 : Type::kCHAR;
}

const PluginField& saved_field(const PluginFieldCollection& fields, const char* name, Type type) {
  for (int32_t index = 0; index < fields.nbFields; ++index) {
    const PluginField& field = fields.fields[index];
    if (field.name && std::strcmp(field.name, name) == 0 && field.type == type && field.data &&
        field.length > 0) {
      return field;
    }
  }
  throw Error(concat("the saved field ", name, " is missing or damaged; build the engine again"));
}

}  // namespace

std::vector<PluginField> declare_attributes(const Op& op) {
  std::vector<PluginField> fields;
  for (const AttributeSpec& spec : op.attributes) {
    fields.emplace_back(spec.name, nullptr, type_of(spec.default_value), 1);
  }
  return fields;
}

Attributes read_attributes(const Op& op, const PluginFieldCollection& fields) {
  Attributes attributes(op.attributes);
  for (int32_t index = 0; index < fields.nbFields; ++index) {
    const PluginField& field = fields.fields[index];
    require(field.name != nullptr, "a field has no name");
    // A field with no data is an attribute that the node leaves at its default.
    if (field.data) attributes.set(field.name, read_value(field));
  }
  return attributes;
}

SavedState read_saved_state(const PluginFieldCollection& fields) {
  const auto version = read_scalar<int32_t>(saved_field(fields, kVersionField, Type::kINT32));
  require(version == kFormatVersion, "the engine holds plugin format ", version,
          " and this library reads format ", kFormatVersion, "; build the engine again");

  SavedState state;
  state.attributes = read_text(saved_field(fields, kAttributesField, Type::kCHAR));
  state.default_tactic = read_scalar<int32_t>(saved_field(fields, kTacticField, Type::kINT32));
  const PluginField& grants = saved_field(fields, kGrantsField, Type::kUNKNOWN);
  // With tactic 0 the layer would take itself for one that is being built.
  require(state.default_tactic > 0 && grants.length % sizeof(int64_t) == 0,
          "the saved tactic or workspace sizes are damaged; build the engine again");
  state.grants.resize(grants.length / sizeof(int64_t));
  std::memcpy(state.grants.data(), grants.data, grants.length);
  state.library_build = read_text(saved_field(fields, kBuildField, Type::kCHAR));
  return state;
}

SavedFields::SavedFields(SavedState state)
    : state_(std::move(state)),
      fields_{{
          {kVersionField, &kFormatVersion, Type::kINT32, 1},
          {kAttributesField, state_.attributes.c_str(), Type::kCHAR,
           static_cast<int32_t>(state_.attributes.size() + 1)},
          {kTacticField, &state_.default_tactic, Type::kINT32, 1},
          {kGrantsField, state_.grants.data(), Type::kUNKNOWN,
           static_cast<int32_t>(state_.grants.size() * sizeof(int64_t))},
          {kBuildField, state_.library_build.c_str(), Type::kCHAR,
           static_cast<int32_t>(state_.library_build.size() + 1)},
      }},
      collection_{static_cast<int32_t>(fields_.size()), fields_.data()} {}

}  // namespace thor_trt::tensorrt
