#include "kernels/select.h"

#include <array>
#include <bit>
#include <cmath>

#include "base/bytes.h"
#include "base/dtype.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/select.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/bits-inl.h"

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

struct IsNegative {
  template <class Vector>
  HWY_INLINE auto operator()(Vector bytes) const {
    return bytes < hn::Zero(kI8);
  }
};

// A bit for each word from `first` on that differs from the base's, for up to 64 of `count`.
template <class Word>
HWY_INLINE uint64_t compare_words(const void* words, const void* base, size_t first, size_t count) {
  const auto differ = [&](size_t i) HWY_ATTR {
    return load<Word>(words, first + i) != load<Word>(base, first + i);
  };
  if (first + 64 > count) {
    uint64_t flags = 0;
    for (size_t i = 0; first + i < count; ++i) flags |= uint64_t{differ(i)} << i;
    return flags;
  }
  alignas(32) std::array<uint8_t, 64> differs;
  for (size_t i = 0; i < differs.size(); ++i) differs[i] = differ(i) ? UINT8_MAX : 0;
  return test_bytes(differs.data(), IsNegative());
}

size_t list_changed(const void* words, const void* base, size_t size, size_t count, uint32_t first,
                    uint32_t* positions) {
  return with_word(size, [=]<class Word>(Word) HWY_ATTR {
    size_t found = 0;
    for (uint32_t i = 0; i < count; i += 64)
      found += list_bits(compare_words<Word>(words, base, i, count), first + i, positions + found);
    return found;
  });
}

void set_changed(const void* words, const void* base, size_t size, size_t count, size_t first,
                 uint64_t* flags) {
  with_word(size, [=]<class Word>(Word) HWY_ATTR {
    for (size_t i = 0; i < count; i += 64) {
      const uint64_t found = compare_words<Word>(words, base, i, count);
      flags[(first + i) / 64] |= found << (first % 64);
      flags[((first + i) / 64) + 1] |= (found >> 1) >> (63 - (first % 64));
    }
  });
}

size_t count_set(const uint64_t* flags, size_t count) {
  size_t found = 0;
  for (size_t i = 0; i < count; ++i) found += hwy::PopCount(flags[i]);
  return found;
}

size_t list_set(const uint64_t* flags, size_t count, uint32_t first, uint32_t* positions) {
  size_t found = 0;
  for (uint32_t i = 0; i < count; ++i)
    found += list_bits(flags[i], first + (64 * i), positions + found);
  return found;
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(find_bytes);
HWY_EXPORT(find_floats);
HWY_EXPORT(list_changed);
HWY_EXPORT(set_changed);
HWY_EXPORT(count_set);
HWY_EXPORT(list_set);

void flag_changed(const void* words, const void* base, size_t size, size_t count, size_t first,
                  uint64_t* flags) {
  HWY_DYNAMIC_DISPATCH(set_changed)(words, base, size, count, first, flags);
}

size_t count_flags(const uint64_t* flags, size_t count) {
  return HWY_DYNAMIC_DISPATCH(count_set)(flags, count);
}

size_t list_flags(const uint64_t* flags, size_t count, uint32_t first, uint32_t* positions) {
  return HWY_DYNAMIC_DISPATCH(list_set)(flags, count, first, positions);
}

size_t find_changed(const void* words, const void* base, size_t size, size_t count, uint32_t first,
                    uint32_t* positions) {
  return HWY_DYNAMIC_DISPATCH(list_changed)(words, base, size, count, first, positions);
}

size_t scalar::find_changed(const void* words, const void* base, size_t size, size_t count,
                            uint32_t first, uint32_t* positions) {
  size_t found = 0;
  for (uint32_t i = 0; i < count; ++i) {
    if (load_word(words, size, i) != load_word(base, size, i)) positions[found++] = first + i;
  }
  return found;
}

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
