// The floating-point kernels, for blocks of any floating-point dtype.
#pragma once

#include <cstddef>
#include <type_traits>

#include "base/dtype.h"
#include "base/values.h"
#include "kernels/convert.h"
#include "kernels/quantize.h"

namespace shoestring {

// `values` as the Real that `with_real` picks for their dtype.
template <class Real>
const Real* as_real(DType dtype, const void* values, size_t count, Block& scratch) {
  if (std::is_same_v<Real, double> || dtype == DType::kFloat32 || values == zeros()) {
    return static_cast<const Real*>(values);
  }
  widen(dtype, values, count, static_cast<float*>(scratch.data()));
  return static_cast<const Real*>(scratch.data());
}

// Rounds reals within the dtype's finite range to it.
template <class Real>
void from_real(DType dtype, const Real* reals, size_t count, void* out) {
  if (std::is_same_v<Real, double> || dtype == DType::kFloat32) {
    std::copy_n(reals, count, static_cast<Real*>(out));
  } else if constexpr (std::is_same_v<Real, float>) {
    narrow(dtype, reals, count, out);
  }
}

// The differences `values - base` in units of `step`, for the quantizer.
Differences in_steps(DType dtype, const void* values, const void* base, double step, size_t count,
                     Block& scratch, Block& base_scratch);

// out = origin + offsets * step, rounded to the dtype, finite, and if so asked not below zero.
void displace(DType dtype, bool nonnegative, const void* origin, const float* offsets, double step,
              size_t count, void* out);
// The same for float64 with offsets in full precision.
void displace(bool nonnegative, const double* origin, const double* offsets, size_t count,
              double* out);

// The Euclidean distance between two blocks, over the values that are finite in both.
double distance(const float* one, const float* other, size_t count);
double distance(const double* one, const double* other, size_t count);

// Tests a value's bits.
bool is_finite(DType dtype, const void* values, size_t index);

}  // namespace shoestring
