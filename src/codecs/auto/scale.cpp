#include "codecs/auto/scale.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shoestring {
namespace {

constexpr int kUsualExponent = -8;
constexpr int kFewestDigits = 8;  // unless there are none
constexpr int kMostDigits = 29;

// Centroids run from -24/64 to 39/64 of a step, which is where kRounding puts a level's values.
constexpr int kCentroidBits = 6;
constexpr int kCentroidZero = 24;

void write_centroid(RangeEncoder& out, double excess) {
  const double code = std::clamp(std::round(excess * 64) + kCentroidZero, 0.0, 63.0);
  out.raw(static_cast<uint64_t>(code), kCentroidBits);
}

float read_centroid(RangeDecoder& in) {
  return static_cast<float>(static_cast<int>(in.raw(kCentroidBits)) - kCentroidZero) / 64;
}

}  // namespace

void write_scale(RangeEncoder& out, double step, const Grid& grid) {
  const Centroids centroids = grid.centroids();
  const double one = step * (1 + static_cast<double>(centroids.one));

  // With no level above 1, the nearest power of two and the centroid say all there is to say.
  const bool only_ones = grid.level_bound() == 1;
  const int digits = only_ones ? 0 : std::min(std::ilogb(grid.level_bound()) + 6, kMostDigits);
  const int exponent = std::ilogb(only_ones ? one * std::numbers::sqrt2 : step);
  const double unit = std::ldexp(1.0, digits);
  const double mantissa =
      only_ones ? 1 : std::min(std::round(std::ldexp(step, digits - exponent)), (2 * unit) - 1);

  out.signed_number(exponent - kUsualExponent);
  out.number(only_ones ? 0 : static_cast<uint64_t>(digits - kFewestDigits) + 1);
  out.raw(static_cast<uint64_t>(mantissa - unit), digits);
  write_centroid(out, (one / std::ldexp(mantissa, exponent - digits)) - 1);
  if (!only_ones) write_centroid(out, centroids.others);
}

Scale read_scale(RangeDecoder& in) {
  const int exponent = in.signed_number(2 * kMaxStepExponent) + kUsualExponent;
  if (std::abs(exponent) > kMaxStepExponent + 1) throw_malformed("a step is out of range");
  const auto code = static_cast<int>(in.number(kMostDigits - kFewestDigits + 1));
  const int digits = code == 0 ? 0 : code + kFewestDigits - 1;
  const uint64_t bits =
      (static_cast<uint64_t>(exponent + 1023) << 52) | (in.raw(digits) << (52 - digits));

  Scale scale{std::bit_cast<double>(bits), {read_centroid(in)}};
  if (digits != 0) scale.centroids.others = read_centroid(in);
  return scale;
}

}  // namespace shoestring
