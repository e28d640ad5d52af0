// Sample inputs for the ports of attention_contract.h and head_sources.h.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/check/sample.h"
#include "layers/head_sources.h"

namespace thor_trt {

// 867 tokens to check, and 4680 to time.
inline Shape sample_grid(Purpose purpose, int64_t features) {
  return purpose == Purpose::kCheck ? Shape{2, 3, 17, 17, features} : Shape{1, 3, 30, 52, features};
}

// Enough for the first `count` of Q, K, V and the gate, at their offsets.
inline int64_t fused_features(const Attributes& attributes, int count) {
  int32_t last = 0;
  for (int i = 0; i < count; ++i)
    last = std::max(last, attributes.integer(head_sources::kOffsets[i]));
  return last + head_features(attributes);
}

// Trained attention is peaked, and has outlier channels. So in BF16 [..., heads, tokens, 128] of Q
// or K, each fourth head of five is doubled, and in each fifth a few channels are 8 times as large.
// A sample of three heads stays flat, so that no peaked row hides a fault in small averages.
inline void sharpen_heads(Bytes& bytes, int64_t heads, int64_t tokens) {
  constexpr int kPeaked = 3, kWithOutliers = 4, kOutlierSpacing = 50, kOctave = 1 << 7;
  for (size_t i = 0; i < bytes.size() / 2; ++i) {
    const int kind = i / kHeadWidth / tokens % heads % (kWithOutliers + 1);
    const bool is_outlier = kind == kWithOutliers && i % kHeadWidth % kOutlierSpacing == 0;
    uint16_t value = 0;
    std::memcpy(&value, &bytes[2 * i], 2);
    value += kOctave * (is_outlier ? 3 : kind == kPeaked);
    std::memcpy(&bytes[2 * i], &value, 2);
  }
}

inline void add_gains(Sample& sample, const Attributes& attributes, bool sharp = false) {
  const int32_t heads = attributes.integer("heads");
  for (const char* port : {"query_gain", "key_gain"}) {
    sample.push_back({port, {head_features(attributes)}, Fill::normal(0.2f, 1.1f)});
    if (sharp) sample.back().edit = [=](Bytes& bytes) { sharpen_heads(bytes, heads, 1); };
  }
}

// Fused or strided.
inline Sample sample_heads(const Attributes& attributes, Purpose purpose, int count) {
  const Shape x = sample_grid(purpose, fused_features(attributes, count));
  Sample sample{{"x", x, Fill::normal(1)}};
  for (const char* port : head_sources::kPorts) {
    sample.push_back(
        {port, {x[0], count_tokens(x), attributes.integer("heads"), kHeadWidth}, Fill::normal(1)});
  }
  return sample;
}

}  // namespace thor_trt
