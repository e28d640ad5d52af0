// IExprBuilder for the host. An expression is its value at each of a few input shapes.
#pragma once

#include <algorithm>
#include <deque>

#include "host.h"

namespace host {

// TensorRT's interfaces forward to an implementation object, whose methods have the same names.
class Expression final : public IDimensionExpr {
 public:
  explicit Expression(std::vector<int64_t> values) : body_(std::move(values)) { mImpl = &body_; }
  ~Expression() noexcept override = default;

  static const std::vector<int64_t>& values(const IDimensionExpr& expression) {
    return static_cast<const Expression&>(expression).body_.values;
  }

 private:
  struct Body : apiv::VDimensionExpr {
    explicit Body(std::vector<int64_t> all) : values(std::move(all)) {}
    bool isConstant() const override {
      return std::equal(values.begin() + 1, values.end(), values.begin());
    }
    int64_t getConstantValue() const override { return isConstant() ? values[0] : INT64_MIN; }
    bool isSizeTensor() const override { return false; }

    std::vector<int64_t> values;
  } body_;
};

class ExpressionBuilder final : public IExprBuilder {
 public:
  explicit ExpressionBuilder(size_t points) : body_(points) { mImpl = &body_; }
  ~ExpressionBuilder() noexcept override = default;

  const IDimensionExpr* variable(std::vector<int64_t> values) {
    return &body_.made.emplace_back(std::move(values));
  }

 private:
  struct Body : apiv::VExprBuilder {
    explicit Body(size_t count) : points(count) {}

    const IDimensionExpr* constant(int64_t value) override {
      return &made.emplace_back(std::vector<int64_t>(points, value));
    }

    const IDimensionExpr* operation(DimensionOperation operation, const IDimensionExpr& first,
                                    const IDimensionExpr& second) override {
      std::vector<int64_t> result = Expression::values(first);
      for (size_t i = 0; i < points; ++i) {
        const int64_t other = Expression::values(second)[i];
        if (operation == DimensionOperation::kPROD) {
          result[i] *= other;
        } else if (operation == DimensionOperation::kCEIL_DIV) {
          result[i] = (result[i] + other - 1) / other;
        } else {
          return nullptr;
        }
      }
      return &made.emplace_back(std::move(result));
    }

    const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                            const IDimensionExpr&) override {
      return nullptr;
    }

    size_t points;
    std::deque<Expression> made;
  } body_;
};

}  // namespace host
