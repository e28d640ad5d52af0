#include "core/check/sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "core/error.h"

namespace thor_trt {
namespace {

// A tensor repeats after this many elements. It is prime, so no two rows or tiles are alike.
constexpr int64_t kPeriod = 65521;

float draw(const Fill& fill, bool whole, std::mt19937& random) {
  const auto unit = [&] { return static_cast<float>(random() >> 8) * 0x1p-24f; };
  if (fill.kind == Fill::Kind::kNormal) {
    constexpr float kTurn = 6.2831853f;
    const float radius = std::sqrt(-2 * std::log(1 - unit()));
    return fill.a + fill.b * radius * std::cos(kTurn * unit());
  }
  if (!whole) return fill.a + (fill.b - fill.a) * unit();
  const float number = fill.a + random() % static_cast<uint32_t>(fill.b - fill.a + 1);
  return fill.kind == Fill::Kind::kSignedCodes ? number + (random() & 0x80) : number;
}

Bytes draw_tensor(const SampleInput& input, DType dtype, uint32_t seed) {
  const bool whole = dtype == DType::kInt8 || dtype == DType::kInt32;
  const int64_t width = dtype_bytes(dtype), size = input.shape.volume() * width;
  const int64_t period = std::min(kPeriod * width, size);
  std::mt19937 random(seed);
  Bytes bytes(size);
  for (int64_t at = 0; at < period; at += width) {
    const float real = draw(input.fill, whole, random);
    uint32_t bits = 0;
    std::memcpy(&bits, &real, sizeof real);
    if (whole) bits = static_cast<int32_t>(real);
    if (dtype == DType::kBFloat16) bits >>= 16;
    std::memcpy(&bytes[at], &bits, width);
  }
  for (int64_t at = period; at < size; at += period) {
    std::memcpy(&bytes[at], bytes.data(), std::min(period, size - at));
  }
  if (input.edit) input.edit(bytes);
  return bytes;
}

const SampleInput& input_for(const Port& port, const Sample& sample) {
  for (const SampleInput& input : sample) {
    if (input.port == port.name) return input;
  }
  throw Error(concat("the op's sample has no ", port.name));
}

}  // namespace

#define THOR_TRT_OP(folder) \
  const Op& folder##_op();  \
  const Samples& folder##_samples();
#include "op_list.inc"
#undef THOR_TRT_OP

const Samples& samples_of(const Op& op) {
  const std::string_view name = op.name;
#define THOR_TRT_OP(folder) \
  if (name == folder##_op().name) return folder##_samples();
#include "op_list.inc"
#undef THOR_TRT_OP
  throw Error(concat(name, " has no samples"));
}

std::vector<Node> cases_of(const Op& op) {
  std::vector<Node> cases;
  for (const char* text : samples_of(op).cases) {
    Attributes attributes(op.attributes);
    attributes.set_from_text(text);
    cases.emplace_back(op, attributes);
  }
  return cases;
}

std::vector<Tensor> describe_inputs(const Node& node, Purpose purpose) {
  const Sample sample = samples_of(node.op()).describe(node.attributes(), purpose);
  std::vector<Tensor> tensors;
  for (const Port& port : node.signature().inputs) {
    tensors.push_back({nullptr, port.dtype, input_for(port, sample).shape});
  }
  return tensors;
}

std::vector<HostTensor> draw_inputs(const Node& node, Purpose purpose) {
  const Sample sample = samples_of(node.op()).describe(node.attributes(), purpose);
  std::vector<HostTensor> tensors;
  for (const Port& port : node.signature().inputs) {
    const SampleInput& input = input_for(port, sample);
    tensors.push_back({port.dtype, input.shape, draw_tensor(input, port.dtype, tensors.size())});
  }
  return tensors;
}

}  // namespace thor_trt
