#include "kernels/byte_codes.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/byte_codes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

HWY_INLINE VecF32 all(float value) { return hn::Set(kF32, value); }

HWY_INLINE VecF32 rung(VecF32 value, const Ladder<float>& ladder) {
  const auto place = ((value - hn::Set(kF32, ladder.origin)) * hn::Set(kF32, ladder.scale)) +
                     hn::Set(kF32, ladder.offset);
  return hn::Min(hn::Max(place, hn::Set(kF32, ladder.first)), hn::Set(kF32, ladder.last));
}

void climb_floats(const float* values, size_t count, Ladders<float> ladders, uint8_t* codes) {
  const auto zero = hn::Zero(kF32);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto value = hn::LoadU(kF32, values + i);
    auto code =
        hn::IfThenElse(value < zero, rung(value, ladders.negative), rung(value, ladders.positive));
    code = hn::IfThenElse(value == zero, hn::Set(kF32, ladders.zero), code);
    store_words(hn::ConvertTo(kI32, code), codes + i);
  }
  scalar::climb(values + i, count - i, ladders, codes + i);
}

void climb_stretches(const float* values, size_t count, float divisor, Stretches rule,
                     uint8_t* codes) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto value = hn::LoadU(kF32, values + i) / all(divisor);
    const auto magnitude = hn::Abs(value);
    auto level = hn::IfThenElse(value < all(0), all(126), all(127));
    HWY_UNROLL(7)
    for (const Stretch& stretch : rule.stretches) {
      const auto on_line = (magnitude * all(stretch.scale)) + all(stretch.offset);
      level = hn::Min(level,
                      hn::IfThenElse(magnitude < all(stretch.start), all(stretch.under), on_line));
    }
    auto code = hn::CopySign(level, value);
    code = hn::IfThenElse(value > all(rule.top), all(128),
                          hn::IfThenElse(value < all(rule.bottom), all(-127), code));
    store_words(hn::ConvertTo(kI32, code) + hn::Set(kI32, 127), codes + i);
  }
  scalar::climb(values + i, count - i, divisor, rule, codes + i);
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(climb_floats);
HWY_EXPORT(climb_stretches);

void climb(const float* values, size_t count, const Ladders<float>& ladders, uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(climb_floats)(values, count, ladders, codes);
}

void climb(const float* values, size_t count, float divisor, const Stretches& rule,
           uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(climb_stretches)(values, count, divisor, rule, codes);
}

void scalar::climb(const float* values, size_t count, float divisor, const Stretches& rule,
                   uint8_t* codes) {
  for (size_t i = 0; i < count; ++i) {
    const float value = values[i] / divisor;
    const float magnitude = std::abs(value);
    float level = value < 0 ? 126 : 127;
    for (const auto& [start, under, scale, offset] : rule.stretches) {
      level = std::min(level, magnitude < start ? under : (magnitude * scale) + offset);
    }
    codes[i] = static_cast<uint8_t>(127 + static_cast<int>(std::copysign(level, value)));
    if (value > rule.top) codes[i] = 255;
    if (value < rule.bottom) codes[i] = 0;
  }
}

void look_up(const uint8_t* codes, size_t count, const Codebook& codebook, float* values) {
#pragma GCC unroll 8
  for (size_t i = 0; i < count; ++i) values[i] = codebook[codes[i]];
}

}  // namespace shoestring
#endif
