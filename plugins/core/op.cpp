#include "core/op.h"

#include "core/error.h"
#include "core/text.h"

namespace thor_trt {

// The build lists the folders under plugins/ops. Each defines `const Op& <folder>_op()`.
#define THOR_TRT_OP(folder) const Op& folder##_op();
#include "op_list.inc"
#undef THOR_TRT_OP

const std::vector<const Op*>& all_ops() {
  static const std::vector<const Op*> ops = {
#define THOR_TRT_OP(folder) &folder##_op(),
#include "op_list.inc"
#undef THOR_TRT_OP
  };
  return ops;
}

const Op& find_op(std::string_view name) {
  for (const Op* op : all_ops()) {
    if (name == op->name) return *op;
  }
  throw Error(concat("there is no op '", name, "'; this library has ",
                     join(all_ops(), [](const Op* op) { return op->name; })));
}

const Tensor* Call::find(std::string_view name) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (name == signature.inputs[i].name) return &inputs[i];
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (name == signature.outputs[i].name) return &outputs[i];
  }
  return nullptr;
}

const Tensor& Call::operator[](std::string_view name) const {
  const Tensor* tensor = find(name);
  require(tensor, "there is no tensor ", name);
  return *tensor;
}

void Call::require_shape(std::string_view name, const Shape& expected) const {
  const Shape& shape = (*this)[name].shape;
  require(shape == expected, name, " is ", shape, "; it must be ", expected);
}

void require_code(const Gpu& gpu) {
  require(gpu.has_code, "this library holds no kernels for compute capability ",
          gpu.capability / 10, ".", gpu.capability % 10,
          "; reinstall with THOR_TRT_ARCHS=", gpu.capability, gpu.capability >= 90 ? "a" : "");
}

const char* refuses_before_ampere(const Gpu& gpu) {
  return gpu.capability >= 80 ? nullptr : "it needs compute capability 8.0 or later";
}

const char* refuses_all_but_hopper(const Gpu& gpu) {
  return gpu.capability == 90 ? nullptr : "it needs compute capability 9.0";
}

const char* refuses_all_but_thor(const Gpu& gpu) {
  return gpu.capability == 110 ? nullptr : "it needs compute capability 11.0";
}

}  // namespace thor_trt
