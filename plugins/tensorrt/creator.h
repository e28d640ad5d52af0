// One plugin creator for each op in the registry.
#pragma once

#include <NvInferRuntime.h>

#include <vector>

namespace thor_trt::tensorrt {

const std::vector<nvinfer1::IPluginCreatorInterface*>& all_creators();

}  // namespace thor_trt::tensorrt
