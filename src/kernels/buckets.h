// Sorting finite values into buckets of any widths.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shoestring {

class Buckets {
 public:
  // At most 255 ascending borders. `uses` is about how many values will be sorted.
  Buckets(std::span<const float> borders, size_t uses);

  // A value's code is the number of borders below it.
  void sort(const float* values, size_t count, uint8_t* codes) const;

 private:
  std::array<float, 256> borders_{};
  // By the top 16 bits of a value, the lowest code that it may have. Few need more than one step
  // from there. Empty if it is not worth working out.
  std::vector<uint8_t> lowest_;
};

}  // namespace shoestring
