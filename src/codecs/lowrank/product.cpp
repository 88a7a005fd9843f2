#include "codecs/lowrank/product.h"

#include <cmath>
#include <utility>

#include "base/bytes.h"

namespace shoestring {

Product::Product(Factor of_rows, Factor of_columns, int exponent)
    : left_(std::move(of_rows)),
      right_(std::move(of_columns)),
      panels_(round_up(right_.lines, kPanel) * left_.stride),
      unit_(std::ldexp(1.0, exponent)) {
  for (size_t column = 0; column < right_.lines; ++column) {
    int16_t* pairs = &panels_[place_in_panels(0, column, left_.stride)];
    for (size_t k = 0; k < left_.stride; k += 2) {
      store(load<int32_t>(right_[column] + k), pairs + (k * kPanel));
    }
  }
}

float Product::at(size_t row, size_t column) const {
  const int16_t* left = left_[row];
  const int16_t* right = right_[column];
  uint32_t sum = 0;
  for (size_t k = 0; k < left_.stride; ++k) sum += static_cast<uint32_t>(left[k] * right[k]);
  return static_cast<float>(static_cast<int32_t>(sum));
}

void Product::compute(size_t row, size_t height, size_t column, size_t width,
                      Rows<float> out) const {
  multiply({left_[row], left_.stride}, &panels_[place_in_panels(0, column, left_.stride)],
           {height, left_.stride, width}, out);
}

}  // namespace shoestring
