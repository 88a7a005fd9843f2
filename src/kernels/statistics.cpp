#include "kernels/statistics.h"

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/statistics.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

// Several running results hide the latency of each.
constexpr size_t kWays = 4;

Moments moments_of_floats(const float* values, size_t count, float centre) {
  size_t i = 0;
  Moments found;
#if HWY_HAVE_FLOAT64
  const hn::CappedTag<double, 4> wide;
  const hn::Rebind<float, decltype(wide)> narrow;
  constexpr size_t kWide = hn::MaxLanes(wide);
  hn::Vec<decltype(wide)> sums[kWays];
  hn::Vec<decltype(wide)> squares[kWays];
  for (size_t way = 0; way < kWays; ++way) sums[way] = squares[way] = hn::Zero(wide);
  for (; i + (kWays * kWide) <= count; i += kWays * kWide) {
    HWY_UNROLL(4)
    for (size_t way = 0; way < kWays; ++way) {
      const auto distance = hn::PromoteTo(wide, hn::LoadU(narrow, values + i + (way * kWide))) -
                            hn::Set(wide, centre);
      sums[way] += distance;
      squares[way] = hn::MulAdd(distance, distance, squares[way]);
    }
  }
  const auto total = [&](const auto& ways) {
    return hn::GetLane(hn::SumOfLanes(wide, (ways[0] + ways[1]) + (ways[2] + ways[3])));
  };
  found = {total(sums), total(squares)};
#endif
  found.merge(scalar::moments_of(values + i, count - i, centre));
  return found;
}

Bounds bounds_of_floats(const float* values, size_t count, float sign, float floor) {
  const auto infinity = hn::Set(kF32, HUGE_VALF);
  VecF32 lows[kWays];
  VecF32 highs[kWays];
  for (VecF32& low : lows) low = infinity;
  for (VecF32& high : highs) high = hn::Neg(infinity);
  size_t i = 0;
  for (; i + (kWays * kLanes) <= count; i += kWays * kLanes) {
    HWY_UNROLL(4)
    for (size_t way = 0; way < kWays; ++way) {
      const auto value = hn::LoadU(kF32, values + i + (way * kLanes)) * hn::Set(kF32, sign);
      lows[way] = hn::Min(lows[way], hn::IfThenElse(value > hn::Set(kF32, floor), value, infinity));
      highs[way] = hn::Max(highs[way], value);
    }
  }
  const auto low = hn::Min(hn::Min(lows[0], lows[1]), hn::Min(lows[2], lows[3]));
  const auto high = hn::Max(hn::Max(highs[0], highs[1]), hn::Max(highs[2], highs[3]));
  const Bounds most{hn::GetLane(hn::MinOfLanes(kF32, low)),
                    hn::GetLane(hn::MaxOfLanes(kF32, high))};
  Bounds found = scalar::bounds_above(values + i, count - i, sign, floor);
  if (!most.empty()) found.merge(most);
  return found;
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(moments_of_floats);
HWY_EXPORT(bounds_of_floats);

Moments moments_of(const float* values, size_t count, float centre) {
  return HWY_DYNAMIC_DISPATCH(moments_of_floats)(values, count, centre);
}

Bounds bounds_of(const float* values, size_t count) {
  return bounds_above(values, count, 1, -HUGE_VALF);
}

Bounds bounds_above(const float* values, size_t count, float sign, float floor) {
  return HWY_DYNAMIC_DISPATCH(bounds_of_floats)(values, count, sign, floor);
}

Moments scalar::moments_of(const float* values, size_t count, float centre) {
  Moments found;
  for (size_t i = 0; i < count; ++i) {
    const double distance = static_cast<double>(values[i]) - centre;
    found.merge({distance, distance * distance});
  }
  return found;
}

Bounds scalar::bounds_above(const float* values, size_t count, float sign, float floor) {
  Bounds found;
  for (size_t i = 0; i < count; ++i) {
    if (values[i] * sign > floor) found.merge({values[i] * sign, values[i] * sign});
  }
  return found;
}

}  // namespace shoestring
#endif
