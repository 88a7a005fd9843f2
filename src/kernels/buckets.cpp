#include "kernels/buckets.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace shoestring {
namespace {

constexpr uint32_t kCells = 1 << 16;
constexpr uint32_t kFiniteCells = 0x7F80;  // of each sign

}  // namespace

Buckets::Buckets(std::span<const float> borders, size_t uses) {
  std::fill(std::ranges::copy(borders, borders_.begin()).out, borders_.end(), HUGE_VALF);
  if (uses < kCells) return;

  lowest_.resize(kCells);
  size_t code = 0;
  // In ascending order of their values. A negative cell's lowest value has all low bits set.
  for (uint32_t i = 0; i < 2 * kFiniteCells; ++i) {
    const bool negative = i < kFiniteCells;
    const uint32_t cell = negative ? (kCells / 2) + kFiniteCells - 1 - i : i - kFiniteCells;
    const auto low = std::bit_cast<float>((cell << 16) | (negative ? 0xFFFFU : 0));
    while (borders_[code] < low) ++code;
    lowest_[cell] = static_cast<uint8_t>(code);
  }
}

void Buckets::sort(const float* values, size_t count, uint8_t* __restrict codes) const {
  const float* borders = borders_.data();
  const auto search = [borders](float value) {
    size_t code = 0;
    for (size_t stride = 128; stride > 0; stride /= 2) {
      code += stride * static_cast<size_t>(borders[code + stride - 1] < value);
    }
    return code;
  };
  if (lowest_.empty()) {
    for (size_t i = 0; i < count; ++i) codes[i] = static_cast<uint8_t>(search(values[i]));
    return;
  }
  const uint8_t* lowest = lowest_.data();
  for (size_t i = 0; i < count; ++i) {
    size_t code = lowest[std::bit_cast<uint32_t>(values[i]) >> 16];
    code += static_cast<size_t>(borders[code] < values[i]);
    if (borders[code] < values[i]) [[unlikely]]
      code = search(values[i]);
    codes[i] = static_cast<uint8_t>(code);
  }
}

}  // namespace shoestring
