// An op's attributes, and their text form "name=value;name=value".
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace thor_trt {

// The three kinds that TensorRT's ONNX parser delivers unchanged.
using AttributeValue = std::variant<int32_t, float, std::string>;

struct AttributeSpec {
  const char* name;
  AttributeValue default_value;        // Also fixes the kind.
  std::vector<const char*> choices{};  // Of a string.
};

class Attributes {
 public:
  // Starts from the defaults. `specs` must outlive this object.
  explicit Attributes(const std::vector<AttributeSpec>& specs);

  // These throw Error for an unknown name, a wrong kind, or a string that is not a choice.
  void set(std::string_view name, AttributeValue value);
  void set_from_text(std::string_view text);

  int32_t integer(std::string_view name) const;
  float real(std::string_view name) const;
  const std::string& choice(std::string_view name) const;

  // Every attribute in the contract's order. Floats round-trip exactly, in any locale.
  std::string to_text() const;

 private:
  size_t index_of(std::string_view name) const;

  const std::vector<AttributeSpec>* specs_;
  std::vector<AttributeValue> values_;
};

}  // namespace thor_trt
