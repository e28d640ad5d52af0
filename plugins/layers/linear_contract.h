// The ports that ops with a weight matrix or a modulation share, and their checks.
#pragma once

#include <string>

#include "core/op.h"
#include "device/base/matrix.h"

namespace thor_trt {

// The port names of one layer. thor_trt.contracts.weight_ports gives the layouts.
struct WeightPorts {
  const char* weight;
  const char* block_scales;
  const char* global_scales;
  const char* bias;
  const char* lora = "";
};

Format format_named(const std::string& name);

void add_weight_ports(std::vector<Port>& ports, const WeightPorts& names, Format format);
void add_modulation_ports(std::vector<Port>& ports);
// If the attribute `has_lora` is set: the entries of each of these layers, then the factors.
void add_lora_ports(std::vector<Port>& ports, const Attributes& attributes,
                    const std::vector<WeightPorts>& layers);

// Checks a layer that takes `columns` features, and returns how many it gives. With `stacked`
// matrices, one after another, that is the count for each.
int64_t check_weight(const Call& call, const WeightPorts& names, Format format, int64_t columns,
                     int64_t stacked = 1);

// Checks that `x` can be split into rows for a GEMM, and returns their length.
int64_t check_rows(const Call& call, bool has_norm, bool is_quantised);

// Checks the row of the modulation that the attribute `row_attribute` names.
void check_modulation(const Call& call, const char* row_attribute, int64_t columns);

// Checks `epsilon` and `shards`.
void check_linear_attributes(const Attributes& attributes);

}  // namespace thor_trt
