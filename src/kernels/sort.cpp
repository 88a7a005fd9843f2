#include "kernels/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>

namespace shoestring {

void sort_floats(std::vector<float>& values) {
  constexpr int kDigitBits = 11;
  constexpr size_t kDigits = 1 << kDigitBits;
  if (values.size() < kDigits / 2) {
    std::ranges::sort(values);
    return;
  }
  const auto digit = [](float value, size_t place) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t ordered = bits ^ ((0 - (bits >> 31)) | 0x80000000);
    return (ordered >> (place * kDigitBits)) % kDigits;
  };
  std::array<std::array<uint32_t, kDigits>, 3> starts{};
  for (const float value : values) {
    for (size_t place = 0; place < starts.size(); ++place) ++starts[place][digit(value, place)];
  }
  std::vector<float> sorted(values.size());
  for (size_t place = 0; place < starts.size(); ++place) {
    auto& next = starts[place];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
    for (const float value : values) sorted[next[digit(value, place)]++] = value;
    values.swap(sorted);
  }
}

}  // namespace shoestring
