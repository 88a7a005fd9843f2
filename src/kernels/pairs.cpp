#include "kernels/pairs.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/pairs.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

template <int kBits>
HWY_INLINE VecI32 round_lanes(const float* values, float scale) {
  const auto scaled = hn::LoadU(kF32, values) * hn::Set(kF32, scale);
  const auto most = hn::Set(kF32, static_cast<float>((1 << (kBits - 1)) - 1));
  const auto magnitude = hn::Min(hn::Abs(scaled) + hn::Set(kF32, 0.5F), most);
  return hn::ConvertTo(kI32, hn::CopySignToAbs(magnitude, scaled));
}

void write_float_pairs(const float* fine, const float* coarse, PairScales scales, size_t count,
                       int32_t* words) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto upper = hn::ShiftLeft<kCoarseBits>(round_lanes<kFineBits>(fine + i, scales.fine));
    const auto lower =
        round_lanes<kCoarseBits>(coarse + i, scales.coarse) & hn::Set(kI32, UINT8_MAX);
    hn::StoreU(upper | lower, kI32, words + i);
  }
  scalar::write_pairs(fine + i, coarse + i, scales, count - i, words + i);
}

void mix_float_pairs(const int32_t* words, PairScales scales, size_t count, float* out) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto word = hn::LoadU(kI32, words + i);
    const auto fine = hn::ConvertTo(kF32, hn::ShiftRight<kCoarseBits>(word));
    const auto coarse =
        hn::ConvertTo(kF32, hn::ShiftRight<kFineBits>(hn::ShiftLeft<kFineBits>(word)));
    hn::StoreU((fine * hn::Set(kF32, scales.fine)) + (coarse * hn::Set(kF32, scales.coarse)), kF32,
               out + i);
  }
  scalar::mix_pairs(words + i, scales, count - i, out + i);
}

int find_peak_exponent(const float* values, size_t count) {
  auto peak = hn::Zero(kI32);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    peak = hn::Max(peak, magnitude_bits(hn::LoadU(kF32, values + i)));
  const auto largest = std::bit_cast<float>(max_of(peak));
  return std::max(scalar::peak_exponent(&largest, 1), scalar::peak_exponent(values + i, count - i));
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(write_float_pairs);
HWY_EXPORT(mix_float_pairs);
HWY_EXPORT(find_peak_exponent);

void write_pairs(const float* fine, const float* coarse, PairScales scales, size_t count,
                 int32_t* words) {
  HWY_DYNAMIC_DISPATCH(write_float_pairs)(fine, coarse, scales, count, words);
}

void mix_pairs(const int32_t* words, PairScales scales, size_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(mix_float_pairs)(words, scales, count, out);
}

int peak_exponent(const float* values, size_t count) {
  return HWY_DYNAMIC_DISPATCH(find_peak_exponent)(values, count);
}

namespace scalar {
namespace {

int32_t rounded(float value, int bits) {
  const auto most = static_cast<float>((1 << (bits - 1)) - 1);
  return static_cast<int32_t>(std::copysign(std::min(std::abs(value) + 0.5F, most), value));
}

}  // namespace

void write_pairs(const float* fine, const float* coarse, PairScales scales, size_t count,
                 int32_t* words) {
  for (size_t i = 0; i < count; ++i) {
    words[i] = (rounded(fine[i] * scales.fine, kFineBits) << kCoarseBits) |
               (rounded(coarse[i] * scales.coarse, kCoarseBits) & UINT8_MAX);
  }
}

void mix_pairs(const int32_t* words, PairScales scales, size_t count, float* out) {
  for (size_t i = 0; i < count; ++i) {
    const auto fine = static_cast<float>(words[i] >> kCoarseBits);
    const auto coarse = static_cast<float>((words[i] << kFineBits) >> kFineBits);
    out[i] = (fine * scales.fine) + (coarse * scales.coarse);
  }
}

int peak_exponent(const float* values, size_t count) {
  int32_t peak = 0;
  for (size_t i = 0; i < count; ++i)
    peak = std::max(peak, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  return (peak >> 23) - 126;
}

}  // namespace scalar
}  // namespace shoestring
#endif
