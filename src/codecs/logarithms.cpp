#include "codecs/logarithms.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>

#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

constexpr float kOctave = 0x1p23F;  // in a float32's bits

template <class Real>
void take_logarithms(const Real* reals, size_t count, float offset, float* __restrict out) {
  for (size_t i = 0; i < count; ++i) {
    const auto magnitude = static_cast<float>(std::min<Real>(FLT_MAX, std::abs(reals[i])));
    out[i] = (static_cast<float>(std::bit_cast<int32_t>(magnitude)) * (1 / kOctave)) - offset;
  }
}

}  // namespace

Values logarithms_of(const Values& values, DType dtype, float offset) {
  return values.converted(sizeof(float), [=](const void* in, size_t count, void* out) {
    with_real(dtype, [&]<class Real>(Real) {
      Block scratch;
      take_logarithms(as_real<Real>(dtype, in, count, scratch), count, offset,
                      static_cast<float*>(out));
    });
  });
}

void exponentiate(const float* logarithms, float offset, size_t count, DType dtype, void* out) {
  // Zero's logarithm is 0, and it is to come back as zero whatever the step. Anything else must
  // not, even in a dtype of narrow range.
  constexpr float kLeastPositive = 4;
  constexpr float kMost = 255;  // that of infinity
  const FloatFormat& format = traits(dtype).format;
  const auto least = static_cast<float>(std::ldexp(1.0, 1 - format.bias - format.mantissa_bits));
  const auto most = static_cast<float>(std::min<double>(format.max, FLT_MAX));
  with_real(dtype, [&]<class Real>(Real) {
    std::array<Real, kBlock> reals;
    for (size_t i = 0; i < count; ++i) {
      const float logarithm = std::min(std::max(0.0F, logarithms[i] + offset), kMost);
      const auto value = std::bit_cast<float>(static_cast<int32_t>(logarithm * kOctave));
      reals[i] = logarithm < kLeastPositive ? 0 : std::min(std::max(value, least), most);
    }
    from_real(dtype, reals.data(), count, out);
  });
}

}  // namespace shoestring
