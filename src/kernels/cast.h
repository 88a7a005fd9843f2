// From one floating-point type to another, as the frameworks do it.
#pragma once

#include <cstddef>

#include "shoestring/tensor.h"

namespace shoestring {

// From float64, float32, float16 or bfloat16 to one of the last three, by way of float32. It rounds
// to nearest even, overflows to an infinity, and gives one NaN for all. `count` is at most kBlock.
void cast(DType from, const void* in, size_t count, DType to, void* out);

}  // namespace shoestring
