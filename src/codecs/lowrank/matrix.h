// The encoder's dense matrices, which are either tall and narrow or small.
#pragma once

#include <cstddef>

#include "base/bytes.h"
#include "base/memory.h"
#include "kernels/product.h"

namespace shoestring {

// Row-major, with each row padded with zeros to whole panels.
class Matrix {
 public:
  Matrix() = default;
  Matrix(size_t rows, size_t columns)
      : rows_(rows),
        columns_(columns),
        stride_(round_up(columns, kPanel)),
        values_(rows * stride_) {}

  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }
  size_t stride() const { return stride_; }

  float* operator[](size_t row) { return values_.data() + (row * stride_); }
  const float* operator[](size_t row) const { return values_.data() + (row * stride_); }

  Rows<float> from(size_t row) { return {(*this)[row], stride_}; }
  Rows<const float> view(size_t row = 0) const { return {(*this)[row], stride_}; }
  Strided strided(size_t row = 0) const { return {(*this)[row], stride_, 1}; }

 private:
  size_t rows_ = 0;
  size_t columns_ = 0;
  size_t stride_ = 0;
  AlignedVector<float> values_;
};

// tall * small
Matrix times(const Matrix& tall, const Matrix& small);
// The same in place, for a square `small`.
void transform(Matrix& tall, const Matrix& small);
// The dot product of each column of `one` with each column of `other`.
Matrix dot_columns(const Matrix& one, const Matrix& other);
// dot_columns(tall, tall), in little more than half the time.
Matrix gram_of(const Matrix& tall);

}  // namespace shoestring
