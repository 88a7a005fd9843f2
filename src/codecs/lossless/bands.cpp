#include "codecs/lossless/bands.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/dtype.h"
#include "kernels/members.h"

namespace shoestring {

bool has_exponents(const Reference& reference) {
  return is_float(reference.dtype) && reference.base.present();
}

void take_exponents(DType dtype, const void* base, size_t count, uint8_t* exponents) {
  take_bands(dtype, base, count, 0, UINT8_MAX, exponents);
}

Bands Bands::fit(std::span<const uint8_t> exponents, size_t most, size_t spare) {
  if (most <= 1) return {};
  std::array<size_t, 256> up_to{};
  const size_t stride = (exponents.size() / 4096) | 1;
  for (size_t i = 0; i < exponents.size(); i += stride) ++up_to[exponents[i]];
  std::partial_sum(up_to.begin(), up_to.end(), up_to.begin());
  const auto reaching = [&](size_t count) {
    return static_cast<size_t>(std::ranges::lower_bound(up_to, count) - up_to.begin());
  };
  const size_t total = up_to.back();
  const size_t top = std::min<size_t>(reaching(total - (total / 512)) + spare, 255);
  const size_t count = std::min({top - reaching(1 + (total / 128)) + 1, most, kMost});
  return {static_cast<uint8_t>(top + 1 - count), count};
}

void Bands::write(RangeEncoder& out) const {
  out.number(count - 1);
  if (count > 1) out.raw(lowest, 8);
}

Bands Bands::read(RangeDecoder& in) {
  const size_t count = in.number(kMost - 1) + 1;
  return {static_cast<uint8_t>(count > 1 ? in.raw(8) : 0), count};
}

void Bands::classify(std::span<uint8_t> exponents) const {
  const uint8_t first = lowest;
  const auto last = static_cast<uint8_t>(count - 1);
  for (uint8_t& exponent : exponents) {
    exponent = std::min(static_cast<uint8_t>(std::max(exponent, first) - first), last);
  }
}

}  // namespace shoestring
