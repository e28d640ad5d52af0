// What the C ABI's node pointer points to.
#pragma once

#include "core/node.h"

struct thor_trt_node {
  thor_trt::Node node;
  std::string description;
};
