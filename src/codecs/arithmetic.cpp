#include "codecs/arithmetic.h"

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/bytes.h"
#include "kernels/difference.h"

namespace shoestring {
namespace {

// Whether both the step and its inverse are ordinary float32 numbers. If not, sums are in double.
bool fits_float(double step) { return step >= 0x1p-120 && step <= 0x1p120; }

template <class Real>
Range<Real> range_of(DType dtype, bool nonnegative) {
  const auto max = static_cast<Real>(traits(dtype).format.max);
  return {nonnegative ? 0 : -max, max};
}

}  // namespace

Differences in_steps(DType dtype, const void* values, const void* base, double step, size_t count,
                     Block& scratch, Block& base_scratch) {
  return with_real(dtype, [&]<class Real>(Real) -> Differences {
    const Real* to = as_real<Real>(dtype, values, count, scratch);
    const Real* from = as_real<Real>(dtype, base, count, base_scratch);
    if constexpr (std::is_same_v<Real, float>) {
      if (fits_float(step)) return {to, from, static_cast<float>(1 / step)};
    }
    auto* steps = static_cast<float*>(scratch.data());
    const double scale = 1 / step;
    for (size_t i = 0; i < count; ++i) {
      const double difference = (static_cast<double>(to[i]) - from[i]) * scale;
      steps[i] = static_cast<float>(std::clamp<double>(difference, -kTopLevel, kTopLevel));
    }
    return {steps, static_cast<const float*>(zeros()), 1};
  });
}

void displace(DType dtype, bool nonnegative, const void* origin, const float* offsets, double step,
              size_t count, void* out) {
  if (dtype == DType::kFloat64) {
    scalar::add_scaled(static_cast<const double*>(origin), offsets, step,
                       range_of<double>(dtype, nonnegative), count, static_cast<double*>(out));
    return;
  }
  Block origin_scratch;
  Block sum_scratch;
  const auto* from = as_real<float>(dtype, origin, count, origin_scratch);
  auto* sums = static_cast<float*>(dtype == DType::kFloat32 ? out : sum_scratch.data());
  const auto range = range_of<float>(dtype, nonnegative);
  if (fits_float(step)) {
    add_scaled(from, offsets, static_cast<float>(step), range, count, sums);
  } else {
    scalar::add_scaled(from, offsets, step, range, count, sums);
  }
  if (sums != out) narrow(dtype, sums, count, out);
}

void displace(bool nonnegative, const double* origin, const double* offsets, size_t count,
              double* out) {
  scalar::add_scaled(origin, offsets, 1.0, range_of<double>(DType::kFloat64, nonnegative), count,
                     out);
}

double distance(const float* one, const float* other, size_t count) {
  const float quick = sum_of_squares({one, other, 1}, count);
  if (quick > 0x1p-80F && quick <= FLT_MAX) return std::sqrt(static_cast<double>(quick));
  if (std::memcmp(one, other, count * sizeof(float)) == 0) return 0;
  // Some square has vanished or overflowed, or some value is not finite.
  double sum = 0;
  for (size_t i = 0; i < count; ++i) {
    const double difference = static_cast<double>(one[i]) - other[i];
    sum += std::isfinite(difference) ? difference * difference : 0;
  }
  return std::sqrt(sum);
}

double distance(const double* one, const double* other, size_t count) {
  const auto gap = [&](size_t i) {
    const double difference = std::abs(one[i] - other[i]);
    return difference <= DBL_MAX ? difference : 0;
  };
  double peak = DBL_MIN;
  for (size_t i = 0; i < count; ++i) peak = std::max(peak, gap(i));
  double sum = 0;
  for (size_t i = 0; i < count; ++i) {
    const double share = gap(i) / peak;
    sum += share * share;
  }
  return peak * std::sqrt(sum);
}

bool is_finite(DType dtype, const void* values, size_t index) {
  const DTypeTraits& type = traits(dtype);
  const uint64_t sign = uint64_t{1} << ((8 * type.size) - 1);
  const uint64_t bits = load_word(values, type.size, index);
  return type.format.has_negative_zero ? (bits & ~sign) <= type.format.max_bits : bits != sign;
}

}  // namespace shoestring
