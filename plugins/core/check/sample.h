// Valid inputs for an op, made without Python. Each op folder's sample.cpp describes its own.
#pragma once

#include <functional>

#include "core/device_memory.h"
#include "core/node.h"

namespace thor_trt {

// How a tensor's elements are drawn.
struct Fill {
  enum class Kind { kNormal, kUniform, kSignedCodes } kind;
  float a, b;

  static Fill normal(float deviation, float mean = 0) { return {Kind::kNormal, mean, deviation}; }
  // For an integer type, both ends are included.
  static Fill uniform(float low, float high) { return {Kind::kUniform, low, high}; }
  static Fill constant(float value) { return uniform(value, value); }
  // Bytes from `low` to `high`, with a random top bit.
  static Fill signed_codes(float low, float high) { return {Kind::kSignedCodes, low, high}; }
};

struct SampleInput {
  std::string_view port;  // One that the attributes leave out is ignored.
  Shape shape;
  Fill fill;
  std::function<void(Bytes&)> edit{};
};

using Sample = std::vector<SampleInput>;

// To check: several tiles on each axis, the last one partial, and more tiles than Thor has SMs.
// To time: about as large as in a real model.
enum class Purpose { kCheck, kTime };

struct Samples {
  // Serves any attributes that the contract accepts.
  Sample (*describe)(const Attributes&, Purpose);
  // Attributes that between them reach every kernel of every tactic. The first are also timed.
  std::vector<const char*> cases;
  // The input that is added to the first output, which would hide errors in the rest.
  const char* residual = "";
  // How many times the error of rounding one operand reaches the output.
  float error_gain = 1;
};

const Samples& samples_of(const Op& op);

std::vector<Node> cases_of(const Op& op);

struct HostTensor {
  DType dtype;
  Shape shape;
  Bytes bytes;
};

// In the order of the node's inputs. The same on every call.
std::vector<Tensor> describe_inputs(const Node& node, Purpose purpose);
std::vector<HostTensor> draw_inputs(const Node& node, Purpose purpose);

}  // namespace thor_trt
