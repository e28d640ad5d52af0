// Compares device/layouts.h and numbers.h with CuTe and CUTLASS, on the CPU.
// Prints "check NAME COMPARISONS MISMATCHES" for each subject.
#include <cstdio>
#include <cute/tensor.hpp>
#include <map>
#include <string>

#include "../../support/emulator/device/layouts.h"

namespace {

using namespace cute;
using emulator::Cell;
using UMMA::Major;

std::map<std::string, std::pair<int, int>> tallies;

void expect(const char* subject, bool holds) {
  ++tallies[subject].first;
  tallies[subject].second += !holds;
}

// CuTe counts tensor memory in elements, or in bits.
bool same(Cell cell, int offset, int per_word) {
  return (cell.lane << 16 | cell.column) == static_cast<uint32_t>(offset / per_word);
}

// FP4 is laid out as bytes are, so `kPacking` is 2 for it.
template <Major kMajor, int kPacking, class T, class Atom>
void check_matrix(Atom atom) {
  constexpr int kRows = 256, kDepth = emulator::kDepthBytes / sizeof(T), kSteps = 8;
  alignas(1024) static T shared[kRows * kDepth * kSteps];
  const auto shape = make_shape(Shape<Int<kRows>, Int<kDepth>>{}, _1{}, Int<kSteps>{});
  const auto tensor = make_tensor(make_smem_ptr(shared), UMMA::tile_to_mma_shape(atom, shape));
  const auto descriptors = make_tensor<UMMA::smem_desc<kMajor>>(tensor);  // They start at 0.
  for (int step = 0; step < kSteps; ++step) {
    const emulator::SharedMatrix matrix{descriptors(0, 0, step), kMajor == Major::K,
                                        8 * sizeof(T) / kPacking};
    expect("matrices", !matrix.fault());
    for (int row = 0; row < kRows; ++row) {
      for (int k = 0; k < kDepth * kPacking; ++k) {
        const T* element = &tensor(make_coord(row, k / kPacking), 0, step);
        expect("matrices", matrix.address(row, k) == (element - shared) * sizeof(T));
      }
    }
  }
}

template <class T, int kPacking = 1>
void check_matrices() {
  check_matrix<Major::K, kPacking, T>(UMMA::Layout_K_INTER_Atom<T>{});
  check_matrix<Major::K, kPacking, T>(UMMA::Layout_K_SW32_Atom<T>{});
  check_matrix<Major::K, kPacking, T>(UMMA::Layout_K_SW64_Atom<T>{});
  check_matrix<Major::K, kPacking, T>(UMMA::Layout_K_SW128_Atom<T>{});
  if constexpr (kPacking == 1) {
    check_matrix<Major::MN, 1, T>(UMMA::Layout_MN_INTER_Atom<T>{});
    check_matrix<Major::MN, 1, T>(UMMA::Layout_MN_SW32_Atom<T>{});
    check_matrix<Major::MN, 1, T>(UMMA::Layout_MN_SW64_Atom<T>{});
    check_matrix<Major::MN, 1, T>(UMMA::Layout_MN_SW128_Atom<T>{});
  }
}

template <class Load>
void check_registers(emulator::Access shape) {
  const typename Copy_Traits<Load>::DstLayout registers;
  const typename Copy_Traits<Load>::ValID bits;
  for (int thread = 0; thread < 32; ++thread) {
    for (int i = 0; i < size<1>(registers) / 32; ++i)
      expect("registers",
             same(register_cell(shape, thread, i), bits(registers(thread, i * 32)), 32));
  }
}

template <int kBlocks, int kRows>
void check_accumulator() {
  constexpr int kN = 96;
  const auto descriptor = UMMA::make_instr_desc<float_e4m3_t, float_e5m2_t, float, kRows * kBlocks,
                                                kN, Major::K, Major::MN, UMMA::ScaleIn::Neg>();
  const emulator::Mma mma{descriptor.desc_, emulator::Kind::kF8f6f4, kBlocks};
  expect("instructions", !mma.fault() && mma.rows() == kRows && mma.n() == kN && mma.negated() &&
                             mma.k_major(0) && !mma.k_major(1) &&
                             mma.format(0) == emulator::Format::kE4m3 &&
                             mma.format(1) == emulator::Format::kE5m2);
  for (int bit : {0, 1, 2, 3, 5, 6, 23, 29, 30, 31})
    expect("instructions", emulator::Mma{mma.descriptor | 1u << bit, mma.kind, kBlocks}.fault());
  const auto layout =
      UMMA::tmem_frg<float, uint32_t, kBlocks>::make(Shape<Shape<Int<kRows>, Int<kN>>, _1, _1>{})
          .layout();
  for (int row = 0; row < kRows; ++row) {
    for (int n = 0; n < kN; ++n)
      expect("accumulators", same(mma.accumulator(row, n), layout(make_coord(row, n), 0, 0), 1));
  }
}

void check_whole_numbers() {
  const auto descriptor =
      UMMA::make_instr_desc<int8_t, uint8_t, int32_t, 64, 128, Major::K, Major::K>();
  const emulator::Mma mma{descriptor.desc_, emulator::Kind::kI8, 1};
  expect("instructions", !mma.fault() && mma.rows() == 64 && mma.n() == 128 && mma.depth() == 32 &&
                             emulator::widen(0x1ff, mma.format(0)) == -1 &&
                             emulator::widen(0x1ff, mma.format(1)) == 255);
  for (int bit : {3, 4, 5, 13, 14})  // Saturation, another result, and negation.
    expect("instructions", emulator::Mma{mma.descriptor ^ 1u << bit, mma.kind, 1}.fault());
}

void check_scales() {
  using Fragment = UMMA::tmem_sf_frg<float_ue4m3_t, 16, 1, false,
                                     UMMA::TmemAllocMode::ScaleFactorDuplicated4by1>;
  const auto layout = Fragment::make(Shape<Shape<_256, Shape<_16, _4>>, _1, _1>{}).layout();
  for (int row = 0; row < 256; ++row) {
    for (int lane = 0; lane < emulator::kLanes; lane += 9) {
      for (int k = 0; k < 64; ++k) {
        const int byte = layout(make_coord(make_coord(row, lane / 32), k), 0, 0);
        expect("scales", same(emulator::scale_cell(row, lane), byte, 4) &&
                             byte % 4 == k / emulator::kScaledDepth);
      }
    }
  }
}

template <class T>
void check_numbers(emulator::Format format) {
  for (uint32_t code = 0; code < 1u << sizeof_bits_v<T>; ++code) {
    const float ours = emulator::widen(code, format), theirs = float(T::bitcast(code));
    expect("numbers", ours == theirs || (std::isnan(ours) && std::isnan(theirs)));
  }
}

}  // namespace

int main() {
  check_matrices<uint16_t>();
  check_matrices<uint8_t>();
  check_matrices<uint8_t, 2>();
  check_registers<SM100_TMEM_LOAD_32dp32b4x>(emulator::Access::k32x32b);
  check_registers<SM100_TMEM_LOAD_16dp64b4x>(emulator::Access::k16x64b);
  check_registers<SM100_TMEM_LOAD_16dp128b4x>(emulator::Access::k16x128b);
  check_registers<SM100_TMEM_LOAD_16dp256b4x>(emulator::Access::k16x256b);
  check_accumulator<1, 64>();
  check_accumulator<1, 128>();
  check_accumulator<2, 64>();
  check_accumulator<2, 128>();
  check_whole_numbers();
  check_scales();
  check_numbers<half_t>(emulator::Format::kF16);
  check_numbers<bfloat16_t>(emulator::Format::kBf16);
  check_numbers<float_e4m3_t>(emulator::Format::kE4m3);
  check_numbers<float_e5m2_t>(emulator::Format::kE5m2);
  check_numbers<float_e2m1_t>(emulator::Format::kE2m1);
  for (float value = -8; value <= 8; value += 1.0f / 64)
    expect("rounding", emulator::round_to_e2m1(value) == float_e2m1_t(value).raw());
  for (const auto& [subject, tally] : tallies)
    std::printf("\ncheck %s %d %d\n", subject.c_str(), tally.first, tally.second);
}
