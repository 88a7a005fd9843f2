// Words with one bit for each of 64 values. Included once for each target, after highway.h.
#if defined(SHOESTRING_BITS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOESTRING_BITS_INL_H
#undef SHOESTRING_BITS_INL_H
#else
#define SHOESTRING_BITS_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "base/bytes.h"
#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {

inline constexpr hn::CappedTag<int8_t, 32> kI8;

// One bit for each of 64 bytes. `test` takes a vector of them, and gives a mask.
template <class Test>
HWY_INLINE uint64_t test_bytes(const uint8_t* bytes, const Test& test) {
  uint64_t flags = 0;
  for (size_t lane = 0; lane < 64; lane += hn::Lanes(kI8)) {
    std::array<uint8_t, 8> bits{};
    const auto* own = reinterpret_cast<const int8_t*>(bytes + lane);
    hn::StoreMaskBits(kI8, test(hn::LoadU(kI8, own)), bits.data());
    flags |= uint64_t{load<uint32_t>(bits.data())} << lane;
  }
  return flags;
}

// Writes `first` plus the place of each set bit, and returns their number. It writes three at a
// time and so may overshoot by three, as a branch for each bit would be mispredicted.
HWY_INLINE size_t list_bits(uint64_t flags, uint32_t first, uint32_t* places) {
  const size_t count = hwy::PopCount(flags);
  do {
    for (int i = 0; i < 3; ++i, flags &= flags - 1) {
      const size_t bit = hwy::Num0BitsBelowLS1Bit_Nonzero64(flags | (uint64_t{1} << 63));
      *places++ = first + static_cast<uint32_t>(bit);
    }
  } while (flags != 0);
  return count;
}

// Where the set bit of this rank is.
HWY_INLINE size_t find_bit(uint64_t flags, size_t rank) {
#if HWY_TARGET == HWY_AVX2 && !defined(HWY_DISABLE_BMI2_FMA)
  return hwy::Num0BitsBelowLS1Bit_Nonzero64(_pdep_u64(uint64_t{1} << rank, flags));
#else
  size_t place = 0;
  HWY_UNROLL(6)
  for (size_t half = 32; half > 0; half /= 2) {
    const size_t below = hwy::PopCount((flags >> place) & ((uint64_t{1} << half) - 1));
    const size_t passes = 0 - static_cast<size_t>(rank >= below);
    rank -= below & passes;
    place += half & passes;
  }
  return place;
#endif
}

}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
