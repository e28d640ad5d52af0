// Hands out aligned pieces of a launch's scratch memory. Without memory, it only counts.
#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace thor_trt {

class Workspace {
 public:
  static constexpr int64_t kAlignment = 1024;

  explicit Workspace(void* memory = nullptr)
      : base_(round_up(reinterpret_cast<uintptr_t>(memory), kAlignment)) {}

  template <class T = uint8_t>
  T* take(int64_t count) {
    const uintptr_t address = base_ + used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return reinterpret_cast<T*>(address);
  }

  // Includes what aligning the start may cost.
  int64_t bytes_needed() const { return used_ ? used_ + kAlignment : 0; }

 private:
  uintptr_t base_;
  int64_t used_ = 0;
};

}  // namespace thor_trt
