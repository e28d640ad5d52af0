// What each calibration kernel gives to main.cpp.
#pragma once

// Starts the kernel on the default stream. False if it refuses the sizes.
bool launch(const int* sizes, void* const* buffers);
