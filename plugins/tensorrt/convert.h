// TensorRT's types, dimensions and expressions as the core's.
#pragma once

#include <NvInferRuntime.h>

#include "core/error.h"
#include "core/shape_algebra.h"
#include "core/tensor.h"

namespace thor_trt::tensorrt {

inline nvinfer1::DataType to_tensorrt(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return nvinfer1::DataType::kBF16;
    case DType::kFloat32:
      return nvinfer1::DataType::kFLOAT;
    case DType::kInt8:
      return nvinfer1::DataType::kINT8;
    case DType::kInt32:
      return nvinfer1::DataType::kINT32;
  }
  throw Error("a data type has no counterpart in TensorRT");
}

inline int checked_rank(int32_t rank) {
  require(0 <= rank && rank <= kMaxRank, "a tensor has rank ", rank);
  return rank;
}

inline Shape to_shape(const nvinfer1::Dims& dims) {
  Shape shape;
  shape.rank = checked_rank(dims.nbDims);
  for (int axis = 0; axis < shape.rank; ++axis) {
    require(dims.d[axis] >= 0, "a dimension is unknown; give the engine a profile that bounds it");
    shape.dims[axis] = dims.d[axis];
  }
  return shape;
}

class ExpressionAlgebra final : public ShapeAlgebra {
 public:
  explicit ExpressionAlgebra(nvinfer1::IExprBuilder& builder) : builder_(builder) {}

  Dim constant(int64_t value) override { return wrap(builder_.constant(value)); }
  Dim product(Dim a, Dim b) override { return apply(nvinfer1::DimensionOperation::kPROD, a, b); }
  Dim ceil_div(Dim a, Dim b) override {
    return apply(nvinfer1::DimensionOperation::kCEIL_DIV, a, b);
  }

  static SymbolicShape to_symbolic(const nvinfer1::DimsExprs& dims) {
    SymbolicShape shape(checked_rank(dims.nbDims));
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = wrap(dims.d[axis]);
    return shape;
  }

  static nvinfer1::DimsExprs to_expressions(const SymbolicShape& shape) {
    nvinfer1::DimsExprs dims{};
    dims.nbDims = checked_rank(static_cast<int32_t>(shape.size()));
    for (size_t axis = 0; axis < shape.size(); ++axis) dims.d[axis] = unwrap(shape[axis]);
    return dims;
  }

 private:
  static Dim wrap(const nvinfer1::IDimensionExpr* expression) {
    require(expression != nullptr, "TensorRT could not form a dimension");
    return {reinterpret_cast<intptr_t>(expression)};
  }

  static const nvinfer1::IDimensionExpr* unwrap(Dim dim) {
    return reinterpret_cast<const nvinfer1::IDimensionExpr*>(dim.handle);
  }

  Dim apply(nvinfer1::DimensionOperation operation, Dim a, Dim b) {
    return wrap(builder_.operation(operation, *unwrap(a), *unwrap(b)));
  }

  nvinfer1::IExprBuilder& builder_;
};

}  // namespace thor_trt::tensorrt
