#include "tensorrt/grants.h"

#include <algorithm>
#include <functional>

#include "core/error.h"

namespace thor_trt::tensorrt {
namespace {

std::vector<int64_t> dimensions_of(const std::vector<Tensor>& tensors) {
  std::vector<int64_t> all;
  for (const Tensor& tensor : tensors) {
    all.insert(all.end(), tensor.shape.dims.begin(), tensor.shape.dims.begin() + tensor.shape.rank);
  }
  return all;
}

}  // namespace

Grants::Grants(const std::vector<int64_t>& words) {
  for (auto word = words.begin(); word != words.end();) {
    const int64_t left = words.end() - word;
    require(left >= 2 && word[0] >= 0 && word[1] >= 0 && word[1] <= left - 2,
            "the saved workspace sizes are damaged; build the engine again");
    const auto next = word + 2 + word[1];
    bytes_by_dimensions_[std::vector<int64_t>(word + 2, next)] = word[0];
    word = next;
  }
}

void Grants::add(const std::vector<Tensor>& largest_inputs, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  bytes_by_dimensions_[dimensions_of(largest_inputs)] = bytes;
}

std::optional<int64_t> Grants::bytes_for(const std::vector<Tensor>& inputs) const {
  const std::vector<int64_t> actual = dimensions_of(inputs);
  const std::lock_guard lock(mutex_);
  std::optional<int64_t> least;
  for (const auto& [largest, bytes] : bytes_by_dimensions_) {
    if (std::equal(actual.begin(), actual.end(), largest.begin(), largest.end(),
                   std::less_equal<>())) {
      least = std::min(bytes, least.value_or(bytes));
    }
  }
  return least;
}

std::vector<int64_t> Grants::to_words() const {
  const std::lock_guard lock(mutex_);
  if (bytes_by_dimensions_.empty()) return {0, 0};
  std::vector<int64_t> words;
  for (const auto& [largest, bytes] : bytes_by_dimensions_) {
    words.insert(words.end(), {bytes, static_cast<int64_t>(largest.size())});
    words.insert(words.end(), largest.begin(), largest.end());
  }
  return words;
}

}  // namespace thor_trt::tensorrt
