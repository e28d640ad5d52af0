// Reads inputs, each after its 32-bit length, and prints 1 for each that is accepted, or else 0.
#include <cstdint>
#include <iostream>
#include <vector>

#include "targets.h"

int main() {
  for (uint32_t size; std::cin.read(reinterpret_cast<char*>(&size), sizeof size);) {
    std::vector<char> input(size);  // Of exact size, so that ASan sees a wide read.
    std::cin.read(input.data(), size);
    std::cout << fuzz::accepts({input.data(), size}) << std::flush;
  }
}
