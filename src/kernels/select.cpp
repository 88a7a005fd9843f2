#include "kernels/select.h"

#include <array>
#include <bit>
#include <cmath>

#include "base/bytes.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/select.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

size_t find_bytes(const uint8_t* bytes, size_t count, uint8_t floor, uint32_t* positions) {
  const hn::CappedTag<uint8_t, 32> u8;
  size_t found = 0;
  size_t i = 0;
  // One word of flags for 64 bytes keeps the unpredictable branches few.
  for (; i + 64 <= count; i += 64) {
    uint64_t flags = 0;
    for (size_t lane = 0; lane < 64; lane += hn::Lanes(u8)) {
      std::array<uint8_t, 8> bits{};
      hn::StoreMaskBits(u8, hn::LoadU(u8, bytes + i + lane) > hn::Set(u8, floor), bits.data());
      flags |= uint64_t{load<uint32_t>(bits.data())} << lane;
    }
    for (; flags != 0; flags &= flags - 1) {
      positions[found++] = static_cast<uint32_t>(i + hwy::Num0BitsBelowLS1Bit_Nonzero64(flags));
    }
  }
  for (; i < count; ++i) {
    if (bytes[i] > floor) positions[found++] = static_cast<uint32_t>(i);
  }
  return found;
}

size_t find_floats(const float* values, size_t count, float threshold, uint32_t* positions) {
  size_t found = 0;
  size_t i = 0;
  for (; i + 64 <= count; i += 64) {
    uint64_t flags = 0;
    HWY_UNROLL(8)
    for (size_t lane = 0; lane < 64; lane += kLanes) {
      const auto reaches = hn::Abs(hn::LoadU(kF32, values + i + lane)) >= hn::Set(kF32, threshold);
      flags |= uint64_t{bits_of(hn::RebindMask(kI32, reaches))} << lane;
    }
    for (; flags != 0; flags &= flags - 1) {
      positions[found++] = static_cast<uint32_t>(i + hwy::Num0BitsBelowLS1Bit_Nonzero64(flags));
    }
  }
  for (; i < count; ++i) {
    if (std::abs(values[i]) >= threshold) positions[found++] = static_cast<uint32_t>(i);
  }
  return found;
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(find_bytes);
HWY_EXPORT(find_floats);

size_t find_above(const uint8_t* bytes, size_t count, uint8_t floor, uint32_t* positions) {
  return HWY_DYNAMIC_DISPATCH(find_bytes)(bytes, count, floor, positions);
}

size_t find_at_least(const float* values, size_t count, float threshold, uint32_t* positions) {
  return HWY_DYNAMIC_DISPATCH(find_floats)(values, count, threshold, positions);
}

size_t scalar::find_at_least(const float* values, size_t count, float threshold,
                             uint32_t* positions) {
  size_t found = 0;
  for (size_t i = 0; i < count; ++i) {
    if (std::abs(values[i]) >= threshold) positions[found++] = static_cast<uint32_t>(i);
  }
  return found;
}

size_t scalar::find_above(const uint8_t* bytes, size_t count, uint8_t floor, uint32_t* positions) {
  size_t found = 0;
  for (size_t i = 0; i < count; ++i) {
    if (bytes[i] > floor) positions[found++] = static_cast<uint32_t>(i);
  }
  return found;
}

}  // namespace shoestring
#endif
