// Shape rules are written once against this interface and run on numbers or TensorRT's expressions.
#pragma once

#include <cstdint>
#include <vector>

namespace thor_trt {

// Opaque to a shape rule: a size, or a pointer to an expression.
struct Dim {
  intptr_t handle;
};

using SymbolicShape = std::vector<Dim>;

class ShapeAlgebra {
 public:
  virtual Dim constant(int64_t value) = 0;
  virtual Dim product(Dim a, Dim b) = 0;
  virtual Dim ceil_div(Dim a, Dim b) = 0;

 protected:
  ~ShapeAlgebra() = default;
};

}  // namespace thor_trt
