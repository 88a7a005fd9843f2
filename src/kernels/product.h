// Matrix products: in floats for the encoder's search, and in integers for what it sends.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoestring {

// Both products make this many columns at once, so their matrices are padded to a multiple of it.
inline constexpr size_t kPanel = 16;

template <class T>
struct Rows {
  T* data;
  size_t stride;

  T* operator[](size_t row) const { return data + (row * stride); }
  Rows from(size_t row, size_t column) const { return {(*this)[row] + column, stride}; }
};

// A matrix with a stride on each axis, which makes its transpose free.
struct Strided {
  const float* data;
  size_t row_stride;
  size_t column_stride;

  Strided from(size_t row, size_t column) const {
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
  Strided transposed() const { return {data, column_stride, row_stride}; }
};

// A matrix of `rows` by `inner` times one of `inner` by `columns`.
struct Extent {
  size_t rows;
  size_t inner;
  size_t columns;
};

// out += left * right. CPUs that fuse multiplying and adding round differently from the others.
void multiply_add(Strided left, Rows<const float> right, Extent extent, Rows<float> out);

float dot(const float* one, const float* other, size_t count);

// Where an entry of the right-hand matrix lies for `multiply`: panel by panel, in which each column
// has two rows side by side. `inner` is even.
constexpr size_t place_in_panels(size_t row, size_t column, size_t inner) {
  return (column / kPanel * kPanel * inner) + (row / 2 * 2 * kPanel) + (column % kPanel * 2) +
         (row % 2);
}

// out = left * right, summed modulo 2^32 and then rounded to float: the same bits on every CPU.
void multiply(Rows<const int16_t> left, const int16_t* panels, Extent extent, Rows<float> out);

namespace scalar {
float dot(const float* one, const float* other, size_t count);
void multiply_add(Strided left, Rows<const float> right, Extent extent, Rows<float> out);
void multiply(Rows<const int16_t> left, const int16_t* panels, Extent extent, Rows<float> out);
}  // namespace scalar

}  // namespace shoestring
