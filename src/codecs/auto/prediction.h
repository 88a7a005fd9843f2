// A guess at a tensor's differences that both ends hold. The auto codec codes what it leaves.
#pragma once

#include <cstddef>

#include "kernels/product.h"

namespace shoestring {

class Prediction {
 public:
  virtual double unit() const = 0;

  // A rectangle of it, in units. `column` and `width` are multiples of kPanel.
  virtual void compute(size_t row, size_t height, size_t column, size_t width,
                       Rows<float> out) const = 0;

 protected:
  ~Prediction() = default;
};

}  // namespace shoestring
