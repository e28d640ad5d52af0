// Views of device tensors.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <optional>

namespace thor_trt {

// The values are those of the C ABI.
enum class DType : int32_t { kBFloat16 = 0, kFloat32 = 1, kInt8 = 2, kInt32 = 3 };

const char* dtype_name(DType dtype);
int64_t dtype_bytes(DType dtype);

constexpr int kMaxRank = 8;
constexpr int64_t kTensorAlignment = 16;

template <class T>
constexpr T ceil_div(T a, int64_t b) {
  return static_cast<T>((a + b - 1) / b);
}

template <class T>
constexpr T round_up(T a, int64_t b) {
  return static_cast<T>(ceil_div(a, b) * b);
}

struct Shape {
  int rank = 0;
  std::array<int64_t, kMaxRank> dims{};

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes);

  // A negative axis counts from the end.
  int64_t operator[](int axis) const { return dims[axis < 0 ? rank + axis : axis]; }
  int64_t volume() const { return rank == 0 ? 1 : rows() * (*this)[-1]; }
  // The product of all axes but the last.
  int64_t rows() const;
  bool operator==(const Shape& other) const;
  bool operator!=(const Shape& other) const { return !(*this == other); }
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

struct Tensor {
  void* data = nullptr;  // Null while only shapes are known.
  DType dtype = DType::kBFloat16;
  Shape shape;
  std::optional<std::array<int64_t, kMaxRank>> strides{};  // In elements. None is row-major.

  int64_t stride(int axis) const;
  bool is_contiguous() const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace thor_trt
