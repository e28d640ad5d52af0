#include "core/tensor.h"

#include <algorithm>
#include <ostream>

#include "core/error.h"

namespace thor_trt {

const char* dtype_name(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat32:
      return "float32";
    case DType::kInt8:
      return "int8";
    case DType::kInt32:
      return "int32";
  }
  return "an unknown type";
}

int64_t dtype_bytes(DType dtype) {
  if (dtype == DType::kInt8) return 1;
  return dtype == DType::kBFloat16 ? 2 : 4;
}

Shape::Shape(std::initializer_list<int64_t> sizes) : rank(static_cast<int>(sizes.size())) {
  require(rank <= kMaxRank, "a tensor has at most ", kMaxRank, " axes");
  std::copy(sizes.begin(), sizes.end(), dims.begin());
}

int64_t Shape::rows() const {
  int64_t product = 1;
  for (int axis = 0; axis + 1 < rank; ++axis) product *= dims[axis];
  return product;
}

bool Shape::operator==(const Shape& other) const {
  return rank == other.rank && std::equal(dims.begin(), dims.begin() + rank, other.dims.begin());
}

int64_t Tensor::stride(int axis) const {
  if (strides) return (*strides)[axis];
  int64_t product = 1;
  while (++axis < shape.rank) product *= shape[axis];
  return product;
}

bool Tensor::is_contiguous() const {
  const Tensor dense{data, dtype, shape};
  for (int axis = 0; axis < shape.rank && shape.volume() != 0; ++axis) {
    if (shape[axis] != 1 && stride(axis) != dense.stride(axis)) return false;
  }
  return true;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (int axis = 0; axis < shape.rank; ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

}  // namespace thor_trt
