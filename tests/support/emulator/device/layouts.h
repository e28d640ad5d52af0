// What descriptors mean, and where elements lie in shared and tensor memory.
#pragma once

#include "numbers.h"

namespace emulator {

constexpr int kLanes = 128, kColumns = 512;
constexpr int kWarpLanes = 32;    // Each warp of four reaches one quarter of the lanes.
constexpr int kDepthBytes = 32;   // One MMA's extent along K, whatever the format.
constexpr int kScaledDepth = 16;  // Elements that share an NVFP4 scale.

struct Cell {
  uint32_t lane, column;
  EMULATOR_FUNCTION Cell operator+(Cell other) const {
    return {lane + other.lane, column + other.column};
  }
};

EMULATOR_FUNCTION Cell cell_at(uint32_t address) { return {address >> 16, address & 0xffff}; }

// tcgen05.ld and st: the cell of a thread's register, relative to the instruction's address.
enum class Access : uint32_t { k32x32b, k16x64b, k16x128b, k16x256b };

EMULATOR_FUNCTION Cell register_cell(Access shape, uint32_t thread, uint32_t index) {
  const uint32_t quad = thread / 4, member = thread % 4;
  if (shape == Access::k32x32b) return {thread, index};
  if (shape == Access::k16x64b) return {quad + member % 2 * 8, member / 2 + index * 2};
  if (shape == Access::k16x128b) return {quad + index % 2 * 8, member + index / 2 * 4};
  return {quad + index / 2 % 2 * 8, member * 2 + index % 2 + index / 4 * 8};
}

// A shared-memory descriptor. An element's address is `swizzle(along_rows + along_depth)`.
struct SharedMatrix {
  uint64_t descriptor;
  bool k_major;
  uint32_t element_bits;

  EMULATOR_FUNCTION const char* fault() const {
    constexpr uint64_t kStartAndOffsets = 0x3fff'3fff'3fff, kSwizzle = 7ull << 61;
    if (field(descriptor, 46, 3) != 1) return "bits 46 to 48 of a matrix descriptor must be 1";
    if (descriptor & ~(kStartAndOffsets | kSwizzle | 1ull << 46) || field(descriptor, 61, 1))
      return "a matrix descriptor has bits that are reserved or not emulated";
    return nullptr;
  }

  EMULATOR_FUNCTION uint32_t bytes_at(int bit) const { return field(descriptor, bit, 14) * 16; }
  EMULATOR_FUNCTION uint32_t leading() const { return bytes_at(16); }
  EMULATOR_FUNCTION uint32_t stride() const { return bytes_at(32); }
  // Eight lines of this length make the repeating pattern.
  EMULATOR_FUNCTION uint32_t log_line_bytes() const {
    const uint32_t mode = field(descriptor, 62, 2);
    return mode ? 8 - mode : 4;
  }
  EMULATOR_FUNCTION bool swizzled() const { return log_line_bytes() > 4; }

  EMULATOR_FUNCTION uint32_t across_lines(uint32_t line, uint32_t pattern_step) const {
    return (line % 8 << log_line_bytes()) + line / 8 * pattern_step;
  }
  EMULATOR_FUNCTION uint32_t along_line(uint32_t element, uint32_t pattern_step) const {
    const uint32_t byte = element * element_bits / 8;
    return field(byte, 0, log_line_bytes()) + (byte >> log_line_bytes()) * pattern_step;
  }
  EMULATOR_FUNCTION uint32_t along_rows(uint32_t row) const {
    return bytes_at(0) + (k_major ? across_lines(row, stride())
                                  : along_line(row, swizzled() ? leading() : stride()));
  }
  EMULATOR_FUNCTION uint32_t along_depth(uint32_t k) const {
    return k_major ? along_line(k, leading()) : across_lines(k, swizzled() ? stride() : leading());
  }
  EMULATOR_FUNCTION uint32_t swizzle(uint32_t address) const {
    return address ^ field(address, 7, log_line_bytes() - 4) << 4;
  }
  EMULATOR_FUNCTION uint32_t address(uint32_t row, uint32_t k) const {
    return swizzle(along_rows(row) + along_depth(k));
  }
};

enum class Kind : uint32_t { kF16, kF8f6f4, kNvfp4, kI8 };

// An instruction descriptor. Rows and columns are those of one block's share of D.
struct Mma {
  uint32_t descriptor;
  Kind kind;
  uint32_t blocks;  // 2 for cta_group::2

  EMULATOR_FUNCTION uint32_t m() const { return field(descriptor, 24, 5) * 16; }
  EMULATOR_FUNCTION uint32_t n() const { return field(descriptor, 17, 6) * 8; }
  EMULATOR_FUNCTION uint32_t rows() const { return m() / blocks; }
  EMULATOR_FUNCTION uint32_t element_bits() const { return bit_width(format(0)); }
  EMULATOR_FUNCTION uint32_t depth() const { return kDepthBytes * 8 / element_bits(); }
  EMULATOR_FUNCTION bool negated() const {
    return field(descriptor, 13, 1) != field(descriptor, 14, 1);
  }
  // Operand 0 is A, and 1 is B.
  EMULATOR_FUNCTION bool k_major(int operand) const { return !field(descriptor, 15 + operand, 1); }
  EMULATOR_FUNCTION uint32_t type(int operand) const {
    return field(descriptor, 7 + 3 * operand, 3);
  }
  EMULATOR_FUNCTION Format format(int operand) const {
    if (kind == Kind::kNvfp4) return Format::kE2m1;
    if (kind == Kind::kI8) return type(operand) ? Format::kInt8 : Format::kUint8;
    if (kind == Kind::kF16) return type(operand) ? Format::kBf16 : Format::kF16;
    return type(operand) ? Format::kE5m2 : Format::kE4m3;
  }

  // With 64 rows, a lone block uses half of each warp's lanes. A pair folds N over the spare ones.
  EMULATOR_FUNCTION bool half_lanes() const { return rows() == 64 && blocks == 1; }
  EMULATOR_FUNCTION bool folded() const { return rows() == 64 && blocks == 2; }
  EMULATOR_FUNCTION uint32_t columns() const { return folded() ? n() / 2 : n(); }
  EMULATOR_FUNCTION Cell accumulator(uint32_t row, uint32_t column) const {
    if (half_lanes()) return {row / 16 * kWarpLanes + row % 16, column};
    return {row + column / columns() * 64, column % columns()};
  }

  EMULATOR_FUNCTION const char* fault() const {
    constexpr uint32_t kTypes = 0x3f << 7, kNegations = 3 << 13, kMajors = 3 << 15;
    constexpr uint32_t kSizes = 0x3f << 17 | 0x1f << 24, kFp32Result = 1 << 4,
                       kInt32Result = 2 << 4;
    const bool scaled = kind == Kind::kNvfp4, whole = kind == Kind::kI8;
    const uint32_t result = whole ? kInt32Result : kFp32Result;
    if (descriptor &
        ~(kTypes | kSizes | (whole ? 0 : kNegations) | (scaled ? 0 : kMajors | result)))
      return "the instruction descriptor has bits that are reserved or not emulated";
    if (!scaled && !(descriptor & result)) return "only 32-bit accumulators are emulated";
    if (type(0) > 1 || type(1) > 1 || (element_bits() != 8 && type(0) != type(1)) ||
        (scaled && type(0) != 1))
      return "the operand types are invalid or not emulated";
    const uint32_t n_step = (whole || (kind == Kind::kF8f6f4 && !k_major(1)) ? 16 : 8) * blocks;
    if ((rows() != 128 && (scaled || rows() != 64)) || !n() || n() > 256 || n() % n_step)
      return "the MMA's shape is invalid or not emulated";
    return nullptr;
  }
};

// The word with a row's four NVFP4 scales. Each quarter of the lanes needs its own copy, and the
// one that counts is beside the accumulator's lane.
EMULATOR_FUNCTION Cell scale_cell(uint32_t row, uint32_t accumulator_lane) {
  return {accumulator_lane / kWarpLanes * kWarpLanes + row % kWarpLanes, row / kWarpLanes};
}

}  // namespace emulator
