// What the host tells the device about a tensor map, in bytes of it that Hopper does not use.
#pragma once

#include <cstdint>

namespace emulator {

struct MapNote {
  static constexpr int kOffset = 112;
  static constexpr uint32_t kSignature = 0x726f6854;

  uint32_t signature;
  uint32_t box_bytes;
  uint32_t packed_fp4;  // The map counts bytes where the kernel counts 4-bit elements.
};

}  // namespace emulator
