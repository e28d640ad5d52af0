#include <algorithm>
#include <sstream>

#include "host.h"

namespace host {
namespace {

struct TypeName {
  const char* name;
  DataType type;
  size_t bytes;
};

constexpr TypeName kTypes[] = {{"bfloat16", DataType::kBF16, 2}, {"float32", DataType::kFLOAT, 4},
                               {"int8", DataType::kINT8, 1},     {"int32", DataType::kINT32, 4},
                               {"float16", DataType::kHALF, 2},  {"uint8", DataType::kUINT8, 1}};

template <class Predicate>
const TypeName& find_type(Predicate matches) {
  const auto* found = std::find_if(std::begin(kTypes), std::end(kTypes), matches);
  expect(found != std::end(kTypes), "finding a data type");
  return *found;
}

const TypeName& about(DataType type) {
  return find_type([&](const TypeName& entry) { return entry.type == type; });
}

size_t element_bytes(PluginFieldType type) {
  if (type == PluginFieldType::kINT32 || type == PluginFieldType::kFLOAT32) return 4;
  expect(type == PluginFieldType::kCHAR || type == PluginFieldType::kUNKNOWN, "sizing a field");
  return 1;
}

}  // namespace

Field read_field(std::istream& line) {
  Field field;
  int32_t type = 0;
  std::string hex;
  expect(bool(line >> field.name >> type >> field.length >> hex), "reading a field");
  field.type = static_cast<PluginFieldType>(type);
  for (size_t i = 0; i + 1 < hex.size(); i += 2) {
    field.bytes.push_back(static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16)));
  }
  return field;
}

void write_field(std::ostream& stream, const Field& field) {
  stream << field.name << ' ' << static_cast<int32_t>(field.type) << ' ' << field.length << ' ';
  for (const unsigned char byte : field.bytes) {
    stream << "0123456789abcdef"[byte >> 4] << "0123456789abcdef"[byte & 15];
  }
  if (field.bytes.empty()) stream << '-';
}

std::vector<Field> copy_fields(const PluginFieldCollection* collection) {
  expect(collection != nullptr, "getFieldsToSerialize");
  std::vector<Field> fields;
  for (int32_t i = 0; i < collection->nbFields; ++i) {
    const PluginField& field = collection->fields[i];
    const char* data = static_cast<const char*>(field.data);
    const char* end = data + field.length * element_bytes(field.type);
    fields.push_back({field.name, field.type, field.length, {data, end}});
  }
  return fields;
}

Tensors read_tensors(std::istream& line) {
  std::string word;
  expect(bool(line >> word), "reading tensors");
  std::istringstream list(word);
  Tensors tensors;
  for (std::string item; std::getline(list, item, ',');) {
    std::istringstream parts(item);
    std::string name;
    std::getline(parts, name, ':');
    PluginTensorDesc tensor{};
    tensor.type = find_type([&](const TypeName& entry) { return entry.name == name; }).type;
    tensor.format = TensorFormat::kLINEAR;
    for (std::string size; std::getline(parts, size, 'x');) {
      tensor.dims.d[tensor.dims.nbDims++] = std::stoll(size);
    }
    tensors.push_back(tensor);
  }
  return tensors;
}

void write_tensors(std::ostream& stream, const Tensors& tensors) {
  for (const PluginTensorDesc& tensor : tensors) {
    stream << (&tensor == tensors.data() ? "" : ",") << about(tensor.type).name << ':';
    for (int axis = 0; axis < tensor.dims.nbDims; ++axis) {
      stream << (axis ? "x" : "") << tensor.dims.d[axis];
    }
  }
}

size_t bytes_of(const PluginTensorDesc& tensor) {
  size_t bytes = about(tensor.type).bytes;
  for (int axis = 0; axis < tensor.dims.nbDims; ++axis) bytes *= tensor.dims.d[axis];
  return bytes;
}

}  // namespace host
