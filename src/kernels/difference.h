// Looking differences over, and adding them back.
//
// float64 has the scalar twins alone. Values must be finite, except where a kernel says what it
// does with those that are not.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

namespace shoestring {

// The values `(to - from) * scale`, whose parts are finite.
struct Differences {
  const float* to;
  const float* from;
  float scale;

  float operator[](size_t i) const { return (to[i] - from[i]) * scale; }
  float magnitude(size_t i) const { return std::abs(to[i] - from[i]) * scale; }
  Differences after(size_t count) const { return {to + count, from + count, scale}; }
};

// What one pass finds out about new values and their base.
struct Scan {
  double peak = 0;        // the largest difference in magnitude, if all is finite
  bool finite = true;     // every value and every base value is
  bool negative = false;  // some value is below zero

  void merge(const Scan& other) {
    peak = std::max(peak, other.peak);
    finite = finite && other.finite;
    negative = negative || other.negative;
  }
  bool operator==(const Scan&) const = default;
};

// The bounds within which a sum is kept.
template <class Real>
struct Range {
  Real low;
  Real high;
};

template <class Real>
Real saturate(Real value) {
  constexpr Real kMax = std::numeric_limits<Real>::max();
  return std::clamp(value, -kMax, kMax);
}

namespace scalar {

template <class Real>
Scan scan(const Real* values, const Real* base, size_t count) {
  Scan found;
  for (size_t i = 0; i < count; ++i) {
    found.peak = std::max<double>(found.peak, std::abs(saturate(values[i] - base[i])));
    found.finite &= std::isfinite(values[i]) && std::isfinite(base[i]);
    found.negative |= values[i] < 0;
  }
  if (!found.finite) found.peak = 0;
  return found;
}

inline void write_differences(Differences differences, size_t count, float* out) {
  for (size_t i = 0; i < count; ++i) out[i] = differences[i];
}

inline float add_differences(Differences differences, size_t count, float* sums) {
  float energy = 0;
  for (size_t i = 0; i < count; ++i) {
    sums[i] += differences[i];
    energy += differences[i] * differences[i];
  }
  return energy;
}

// sums += to - from, kept finite. A difference that is not finite counts as nothing.
template <class Real>
void add_finite_differences(const Real* to, const Real* from, size_t count, Real* sums) {
  for (size_t i = 0; i < count; ++i) {
    const Real difference = to[i] - from[i];
    const bool counts = std::abs(difference) <= std::numeric_limits<Real>::max();
    sums[i] = saturate(sums[i] + (counts ? difference : 0));
  }
}

inline float sum_of_squares(Differences differences, size_t count) {
  float sum = 0;
  for (size_t i = 0; i < count; ++i) sum += differences[i] * differences[i];
  return sum;
}

// out = origin + offsets * scale, kept within `range`. A zero offset keeps the sign of a zero.
template <class Real, class Offset, class Scale>
void add_scaled(const Real* origin, const Offset* offsets, Scale scale, Range<Real> range,
                size_t count, Real* out) {
  for (size_t i = 0; i < count; ++i) {
    const Scale sum = offsets[i] == 0 ? origin[i] : origin[i] + (offsets[i] * scale);
    out[i] = static_cast<Real>(std::clamp<Scale>(sum, range.low, range.high));
  }
}

}  // namespace scalar

Scan scan(const float* values, const float* base, size_t count);
inline Scan scan(const double* values, const double* base, size_t count) {
  return scalar::scan(values, base, count);
}

void write_differences(Differences differences, size_t count, float* out);
// Adds each difference to its sum. Returns the sum of their squares, whose rounding depends on the
// CPU.
float add_differences(Differences differences, size_t count, float* sums);
// Its rounding does too. It is not finite if any value is not.
float sum_of_squares(Differences differences, size_t count);

void add_finite_differences(const float* to, const float* from, size_t count, float* sums);
inline void add_finite_differences(const double* to, const double* from, size_t count,
                                   double* sums) {
  scalar::add_finite_differences(to, from, count, sums);
}

void add_scaled(const float* origin, const float* offsets, float scale, Range<float> range,
                size_t count, float* out);

}  // namespace shoestring
