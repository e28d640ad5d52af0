// What an op folder provides: a contract and tactics. Callers go through Node.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/attributes.h"
#include "core/gpu.h"
#include "core/shape_algebra.h"
#include "core/tensor.h"

namespace thor_trt {

inline constexpr const char* kPluginNamespace = "thor_trt";
inline constexpr const char* kPluginVersion = "1";

struct Port {
  const char* name;
  DType dtype;
  bool strided = false;  // Whether it takes any strides and alignment.
};

struct Signature {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

// One call's attributes and tensors, which are found by their port names.
struct Call {
  const Attributes& attributes;
  const Signature& signature;
  const std::vector<Tensor>& inputs;
  const std::vector<Tensor>& outputs;

  const Tensor* find(std::string_view name) const;
  const Tensor& operator[](std::string_view name) const;

  // Null if the attributes leave this port out.
  template <class T>
  T* data(std::string_view name) const {
    const Tensor* tensor = find(name);
    return tensor ? tensor->as<T>() : nullptr;
  }

  void require_shape(std::string_view name, const Shape& expected) const;
};

class Workspace;

// A tactic serves every shape that the contract accepts, so one choice holds for a whole profile.
struct Tactic {
  int32_t number;  // Stored in engines: positive, and never reused.
  const char* name;
  // Why it cannot run on this GPU, or null if it can.
  const char* (*refusal)(const Gpu&);
  const char* (*arithmetic)(const Attributes&);
  // Takes the buffers that `launch` will. Their size must not fall as any dimension grows.
  void (*reserve)(const Call&, Workspace&);
  void (*launch)(const Call&, const Gpu&, Workspace&, Stream);
  // It has never run on real hardware, so it is offered only where it has matched `portable`.
  bool unproven = false;
  // Optional: work for a shape that may allocate and wait, such as timing a library's algorithms.
  // Its tensors and workspace have placeholders for addresses. `launch` must also work without it.
  void (*prepare)(const Call&, Workspace&) = nullptr;
  bool only_by_name = false;  // It is offered only if THOR_TRT_TACTICS names it.
  // Of a library that holds its kernels, which the build's hash cannot cover. Each needs a verdict.
  size_t (*library_version)() = nullptr;
};

constexpr int32_t kPortableTactic = 1;
constexpr int32_t kSm90Tactic = 2;
constexpr int32_t kSm110Tactic = 10;
// Throws Error unless this build holds kernels for `gpu`.
void require_code(const Gpu& gpu);
const char* refuses_before_ampere(const Gpu& gpu);
const char* refuses_all_but_hopper(const Gpu& gpu);
const char* refuses_all_but_thor(const Gpu& gpu);

struct Op {
  const char* name;
  std::vector<AttributeSpec> attributes;
  // Throws Error for attributes that make no sense.
  Signature (*signature)(const Attributes&);
  std::vector<SymbolicShape> (*output_shapes)(const Attributes&, const std::vector<SymbolicShape>&,
                                              ShapeAlgebra&);
  // Throws Error, with the reason, for input shapes that no tactic serves.
  void (*check)(const Call&);
  std::vector<Tactic> tactics;  // Best first; `portable` last.
};

const std::vector<const Op*>& all_ops();
const Op& find_op(std::string_view name);

}  // namespace thor_trt
