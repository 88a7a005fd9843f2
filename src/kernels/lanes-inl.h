// The vector types that all kernels share. Included once for each target, after highway.h.
#if defined(SHOESTRING_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOESTRING_LANES_INL_H
#undef SHOESTRING_LANES_INL_H
#else
#define SHOESTRING_LANES_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/shuffles.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::CappedTag<float, 8> kF32;
inline constexpr hn::CappedTag<int32_t, 8> kI32;
inline constexpr hn::CappedTag<uint32_t, 8> kU32;
inline constexpr size_t kLanes = hn::MaxLanes(kF32);

// Keep vectors in plain arrays. std::array's constructor is not compiled for the target, so on Arm
// it cannot inline theirs.
using VecF32 = hn::Vec<decltype(kF32)>;
using VecI32 = hn::Vec<decltype(kI32)>;

// One unsigned 8-bit or 16-bit word to each 32-bit lane, and back. Stored lanes must fit the word.
template <class Word>
HWY_INLINE VecI32 load_words(const Word* from) {
  return hn::PromoteTo(kI32, hn::LoadU(hn::Rebind<Word, decltype(kI32)>(), from));
}

template <class Word>
HWY_INLINE void store_words(VecI32 lanes, Word* to) {
  const hn::Rebind<Word, decltype(kI32)> words;
  hn::StoreU(hn::DemoteTo(words, lanes), words, to);
}

// A logical shift, where Highway's shift of signed lanes would copy the sign.
template <int kBits>
HWY_INLINE VecI32 shift_down(VecI32 lanes) {
  return hn::BitCast(kI32, hn::ShiftRight<kBits>(hn::BitCast(kU32, lanes)));
}

HWY_INLINE VecI32 magnitude_bits(VecF32 values) { return hn::BitCast(kI32, hn::Abs(values)); }
HWY_INLINE VecI32 sign_bit(VecF32 values) { return shift_down<31>(hn::BitCast(kI32, values)); }

HWY_INLINE size_t bits_of(hn::Mask<decltype(kI32)> mask) {
  std::array<uint8_t, 8> bits{};
  hn::StoreMaskBits(kI32, mask, bits.data());
  return bits[0];
}

HWY_INLINE VecI32 collect(VecI32 lanes, size_t mask) {
  return hn::TableLookupLanes(lanes, hn::SetTableIndices(kI32, kShuffles.collect[mask].data()));
}

HWY_INLINE VecI32 deal(VecI32 lanes, size_t mask) {
  return hn::TableLookupLanes(lanes, hn::SetTableIndices(kI32, kShuffles.deal[mask].data()));
}

HWY_INLINE int32_t sum_of(VecI32 lanes) { return hn::GetLane(hn::SumOfLanes(kI32, lanes)); }
HWY_INLINE float sum_of(VecF32 lanes) { return hn::GetLane(hn::SumOfLanes(kF32, lanes)); }
HWY_INLINE int32_t max_of(VecI32 lanes) { return hn::GetLane(hn::MaxOfLanes(kI32, lanes)); }

}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
