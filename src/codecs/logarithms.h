// Coding magnitudes by their logarithms, so that a step is a relative precision.
//
// The logarithm here is a float32's bits read as a number: its biased exponent, plus its mantissa
// as a fraction. That is within 0.09 of 127 + log2(x), and needs no libm to undo.
#pragma once

#include <cstddef>

#include "base/values.h"

namespace shoestring {

// The float32 logarithms of the magnitudes of `values`, less `offset`.
Values logarithms_of(const Values& values, DType dtype, float offset);

// The inverse, for at most kBlock of them. Results are finite and not negative.
void exponentiate(const float* logarithms, float offset, size_t count, DType dtype, void* out);

}  // namespace shoestring
