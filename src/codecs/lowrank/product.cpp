#include "codecs/lowrank/product.h"

#include <cmath>
#include <utility>

#include "base/bytes.h"

namespace shoestring {

Product::Product(Factor of_rows, const Factor& of_columns, int exponent)
    : left_(std::move(of_rows)),
      columns_(of_columns.lines),
      panels_(round_up(columns_, kPanel) * left_.stride),
      unit_(std::ldexp(1.0, exponent)) {
  for (size_t column = 0; column < columns_; ++column) {
    int16_t* pairs = &panels_[place_in_panels(0, column, left_.stride)];
    for (size_t k = 0; k < left_.stride; k += 2) {
      store(load<int32_t>(of_columns[column] + k), pairs + (k * kPanel));
    }
  }
}

void Product::compute(size_t row, size_t height, size_t column, size_t width,
                      Rows<float> out) const {
  multiply({left_[row], left_.stride}, &panels_[place_in_panels(0, column, left_.stride)],
           {height, left_.stride, width}, out);
}

}  // namespace shoestring
