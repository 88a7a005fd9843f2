// The low-rank part of a tensor, as both ends hold it: two factors of integers and a power of two.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/memory.h"
#include "codecs/auto/prediction.h"

namespace shoestring {

inline constexpr size_t kMaxRank = 256;

// For each line of a matrix, which is a row or a column, its share of each component.
struct Factor {
  Factor(size_t lines, size_t rank)
      : lines(lines), rank(rank), stride(rank + (rank % 2)), values(lines * stride) {}

  int16_t* operator[](size_t line) { return values.data() + (line * stride); }
  const int16_t* operator[](size_t line) const { return values.data() + (line * stride); }

  size_t lines;
  size_t rank;
  size_t stride;
  std::vector<int16_t> values;
};

class Product final : public Prediction {
 public:
  Product(Factor of_rows, Factor of_columns, int exponent);

  double unit() const override { return unit_; }

  // One value of the product, in units.
  float at(size_t row, size_t column) const;
  void compute(size_t row, size_t height, size_t column, size_t width,
               Rows<float> out) const override;

 private:
  Factor left_;
  Factor right_;
  AlignedVector<int16_t> panels_;  // the right factor again, as `multiply` takes it
  double unit_;
};

}  // namespace shoestring
