// The workspace that TensorRT set aside for a layer, which it does not repeat at run time.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/tensor.h"

namespace thor_trt::tensorrt {

// One grant for each profile. Thread-safe, because all clones of a plugin share one of these:
// TensorRT does not say whether the clone that it saves is the one that it sized.
class Grants {
 public:
  Grants() = default;
  // Throws Error unless `words` came from `to_words`.
  explicit Grants(const std::vector<int64_t>& words);

  void add(const std::vector<Tensor>& largest_inputs, int64_t bytes);

  // A plugin is not told its profile, so this is the least grant of those that hold `inputs`.
  std::optional<int64_t> bytes_for(const std::vector<Tensor>& inputs) const;

  // For each grant: its bytes, a count, and that many dimensions of the largest inputs. With no
  // grant it is two zeros, since nothing says that TensorRT stores an empty field.
  std::vector<int64_t> to_words() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::vector<int64_t>, int64_t> bytes_by_dimensions_;
};

}  // namespace thor_trt::tensorrt
