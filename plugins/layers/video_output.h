// The end of both of the VAE's ops: the residual, the activation, and the ring that takes it.
#pragma once

#include "core/op.h"
#include "device/video/frames.h"

namespace thor_trt::video {

constexpr int kMaxFrames = 1024, kMaxSide = 8192, kMaxChannels = 4096;

// `own`, then "activation", "keeps_sums" and "has_cache".
std::vector<AttributeSpec> with_output_attributes(std::vector<AttributeSpec> own);

// `inputs`, then those of `residual`, `gain`, `cache` and `position` that the attributes call for.
Signature with_output_ports(std::vector<Port> inputs, const Attributes& attributes);

// `sums` is the shape of this call's own frames.
std::vector<SymbolicShape> output_shapes(const Attributes& attributes,
                                         const std::vector<SymbolicShape>& inputs,
                                         const SymbolicShape& sums);

void check_frames(const Call& call, const char* port);
// `shape` but for its slots, of which it needs as many or more.
void check_ring(const Call& call, const char* port, const Shape& shape);
// All but the residual.
void check_output(const Call& call, const Shape& sums);

Frames frames_of(const Call& call, const char* port, const char* position = "");

// If `next_cache` is not `cache` itself, this copies one to the other.
Output start_output(const Call& call, int frames, const Gpu& gpu, Stream stream);

}  // namespace thor_trt::video
