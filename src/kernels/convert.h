// Floats of 8 and 16 bits to float32 and back. They need no alignment.
#pragma once

#include <cstddef>

#include "shoestring/tensor.h"

namespace shoestring {

// Exact for finite values. Infinities and NaNs come out as one or the other.
void widen(DType dtype, const void* in, size_t count, float* out);

// Rounds to nearest, ties to even. Magnitudes must not exceed the dtype's largest finite one.
void narrow(DType dtype, const float* in, size_t count, void* out);

namespace scalar {
void widen(DType dtype, const void* in, size_t count, float* out);
void narrow(DType dtype, const float* in, size_t count, void* out);
}  // namespace scalar

}  // namespace shoestring
