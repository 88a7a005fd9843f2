// A tensor whose axes have grown or shrunk since its base.
//
// The *common part* is the corner that both have. The *rim* is all other elements of the tensor.
#pragma once

#include "shoestring/tensor.h"

namespace shoestring {

// Both have the same number of axes.
Shape common_shape(const Shape& one, const Shape& other);

// A view of the corner of this shape.
Tensor crop(const Tensor& tensor, const Shape& shape);

// Whether the common part comes first in row-major order, and all of the rim after it.
bool is_prefix(const Shape& common, const Shape& whole);

// The rim in row-major order, as a vector.
Tensor cut_rim(const Tensor& whole, const Shape& common);

// Fills the row-major `whole` from its two row-major parts.
void join_rim(const Tensor& common, const Tensor& rim, const Tensor& whole);

}  // namespace shoestring
