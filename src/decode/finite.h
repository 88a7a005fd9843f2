// Keeping NaN and Inf out of residuals and means.
#pragma once

#include <cstddef>
#include <string>

#include "shoestring/tensor.h"

namespace shoestring {

// Throws NonFinite, naming the tensor, if a value in the block differs from its base and is not
// finite. With `strict` it also throws if such a value's base is not, for their difference is not.
void check_finite(const std::string& name, DType dtype, const void* values, const void* base,
                  size_t count, bool strict);

}  // namespace shoestring
