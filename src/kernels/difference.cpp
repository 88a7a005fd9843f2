#include "kernels/difference.h"

#include <bit>
#include <cfloat>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/difference.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

Scan scan_floats(const float* values, const float* base, size_t count) {
  // Magnitudes are compared as integers, among which infinities and NaNs are the largest.
  constexpr auto kMaxBits = std::bit_cast<int32_t>(FLT_MAX);
  constexpr size_t kAhead = 1024;
  auto peak = hn::Zero(kI32);
  auto largest = hn::Zero(kI32);
  auto negative = hn::Zero(kF32);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    // The hardware does not look past the end of a page, and this is the first pass over memory.
    hwy::Prefetch(values + i + kAhead);
    hwy::Prefetch(base + i + kAhead);
    const auto value = hn::LoadU(kF32, values + i);
    const auto origin = hn::LoadU(kF32, base + i);
    peak = hn::Max(peak, magnitude_bits(value - origin));
    largest = hn::Max(largest, hn::Max(magnitude_bits(value), magnitude_bits(origin)));
    negative = hn::Or(negative, hn::VecFromMask(kF32, value < hn::Zero(kF32)));
  }
  Scan found = scalar::scan(values + i, base + i, count - i);
  found.merge({.peak = std::bit_cast<float>(std::min(max_of(peak), kMaxBits)),
               .finite = max_of(largest) <= kMaxBits,
               .negative = max_of(sign_bit(negative)) != 0});
  if (!found.finite) found.peak = 0;
  return found;
}

HWY_INLINE VecF32 load_differences(Differences differences, size_t i) {
  return (hn::LoadU(kF32, differences.to + i) - hn::LoadU(kF32, differences.from + i)) *
         hn::Set(kF32, differences.scale);
}

void write_float_differences(Differences differences, size_t count, float* out) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    hn::StoreU(load_differences(differences, i), kF32, out + i);
  scalar::write_differences(differences.after(i), count - i, out + i);
}

float add_float_differences(Differences differences, size_t count, float* sums) {
  auto energy = hn::Zero(kF32);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto difference = load_differences(differences, i);
    hn::StoreU(hn::LoadU(kF32, sums + i) + difference, kF32, sums + i);
    energy += difference * difference;
  }
  return sum_of(energy) + scalar::add_differences(differences.after(i), count - i, sums + i);
}

void add_finite_floats(const float* to, const float* from, size_t count, float* sums) {
  const auto high = hn::Set(kF32, FLT_MAX);
  const auto low = hn::Set(kF32, -FLT_MAX);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto difference = hn::LoadU(kF32, to + i) - hn::LoadU(kF32, from + i);
    const auto counted = hn::IfThenElseZero(hn::Abs(difference) <= high, difference);
    hn::StoreU(hn::Min(hn::Max(hn::LoadU(kF32, sums + i) + counted, low), high), kF32, sums + i);
  }
  scalar::add_finite_differences(to + i, from + i, count - i, sums + i);
}

float sum_float_squares(Differences differences, size_t count) {
  // Two sums, so that one addition need not wait for the last.
  auto even = hn::Zero(kF32);
  auto odd = hn::Zero(kF32);
  size_t i = 0;
  for (; i + (2 * kLanes) <= count; i += 2 * kLanes) {
    const auto first = load_differences(differences, i);
    const auto second = load_differences(differences, i + kLanes);
    even += first * first;
    odd += second * second;
  }
  return sum_of(even + odd) + scalar::sum_of_squares(differences.after(i), count - i);
}

void add_floats(const float* origin, const float* offsets, float scale, Range<float> range,
                size_t count, float* out) {
  const auto low = hn::Set(kF32, range.low);
  const auto high = hn::Set(kF32, range.high);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto start = hn::LoadU(kF32, origin + i);
    const auto offset = hn::LoadU(kF32, offsets + i);
    auto sum =
        hn::IfThenElse(offset == hn::Zero(kF32), start, start + (offset * hn::Set(kF32, scale)));
    // Min and Max differ between CPUs on zeros of opposite signs; comparisons do not.
    sum = hn::IfThenElse(sum < low, low, sum);
    hn::StoreU(hn::IfThenElse(high < sum, high, sum), kF32, out + i);
  }
  scalar::add_scaled(origin + i, offsets + i, scale, range, count - i, out + i);
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(scan_floats);
HWY_EXPORT(write_float_differences);
HWY_EXPORT(add_float_differences);
HWY_EXPORT(add_finite_floats);
HWY_EXPORT(sum_float_squares);
HWY_EXPORT(add_floats);

Scan scan(const float* values, const float* base, size_t count) {
  return HWY_DYNAMIC_DISPATCH(scan_floats)(values, base, count);
}

void write_differences(Differences differences, size_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(write_float_differences)(differences, count, out);
}

float add_differences(Differences differences, size_t count, float* sums) {
  return HWY_DYNAMIC_DISPATCH(add_float_differences)(differences, count, sums);
}

void add_finite_differences(const float* to, const float* from, size_t count, float* sums) {
  HWY_DYNAMIC_DISPATCH(add_finite_floats)(to, from, count, sums);
}

float sum_of_squares(Differences differences, size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_float_squares)(differences, count);
}

void add_scaled(const float* origin, const float* offsets, float scale, Range<float> range,
                size_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(add_floats)(origin, offsets, scale, range, count, out);
}

}  // namespace shoestring
#endif
