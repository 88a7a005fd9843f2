// Highway's own conversions truncate or differ by target, so these work on the bits. Only AVX2's
// instructions for float16 are known to agree.
#include "kernels/convert.h"

#include <bit>
#include <cfloat>
#include <cstdint>

#include "base/bytes.h"
#include "base/dtype.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convert.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

#ifndef SHOESTRING_CONVERT_ONCE
#define SHOESTRING_CONVERT_ONCE
namespace shoestring {
namespace {

constexpr int32_t kNanBits = 0x7FC00000;

// How the bits of a narrow float relate to those of a float32.
struct Narrow {
  explicit Narrow(DType dtype) : Narrow(traits(dtype).format, size_of(dtype)) {}

  Narrow(const FloatFormat& format, size_t size)
      : sign_shift((8 * static_cast<int>(size)) - 1),
        shift(23 - format.mantissa_bits),
        rebias((127 - format.bias) << 23),
        first_normal(1 << format.mantissa_bits),
        max(static_cast<int32_t>(format.max_bits)),
        magic((127 + 24 - format.bias - format.mantissa_bits) << 23),
        has_negative_zero(format.has_negative_zero) {}

  int sign_shift;
  int shift;
  int32_t rebias;
  int32_t first_normal;
  int32_t max;
  // The bits of the power of two whose last place is the narrow type's smallest denormal. Adding
  // a denormal to it rounds that, and leaves its code in the low bits.
  int32_t magic;
  bool has_negative_zero;
};

}  // namespace
}  // namespace shoestring
#endif

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

[[maybe_unused]] constexpr hn::Rebind<hwy::float16_t, decltype(kF32)> kF16;

HWY_INLINE VecI32 widen_lanes(const Narrow& type, VecI32 code) {
  const auto sign_mask = hn::Set(kI32, 1 << type.sign_shift);
  const auto magic = hn::Set(kI32, type.magic);
  const auto magnitude = hn::AndNot(sign_mask, code);
  const auto normal = hn::ShiftLeftSame(magnitude, type.shift) + hn::Set(kI32, type.rebias);
  const auto denormal = hn::BitCast(kF32, magic + magnitude) - hn::BitCast(kF32, magic);
  const auto finite = hn::IfThenElse(magnitude < hn::Set(kI32, type.first_normal),
                                     hn::BitCast(kI32, denormal), normal);
  auto is_nan = magnitude > hn::Set(kI32, type.max);
  if (!type.has_negative_zero) is_nan = code == sign_mask;
  const auto sign = hn::ShiftLeftSame(code & sign_mask, 31 - type.sign_shift);
  return hn::IfThenElse(is_nan, hn::Set(kI32, kNanBits), finite | sign);
}

HWY_INLINE VecI32 narrow_lanes(const Narrow& type, VecF32 value) {
  const auto magic = hn::Set(kI32, type.magic);
  const auto rebiased = magnitude_bits(value) - hn::Set(kI32, type.rebias);
  const auto odd = hn::ShiftRightSame(rebiased, type.shift) & hn::Set(kI32, 1);
  const auto under_half = hn::Set(kI32, (1 << (type.shift - 1)) - 1);
  const auto normal = hn::ShiftRightSame(rebiased + under_half + odd, type.shift);
  const auto denormal = hn::BitCast(kI32, hn::Abs(value) + hn::BitCast(kF32, magic)) - magic;
  const auto magnitude = hn::IfThenElse(rebiased < hn::Set(kI32, 1 << 23), denormal, normal);
  auto sign = hn::ShiftLeftSame(sign_bit(value), type.sign_shift);
  if (!type.has_negative_zero) sign = hn::IfThenZeroElse(magnitude == hn::Zero(kI32), sign);
  return magnitude | sign;
}

template <class Word>
void widen_words(DType dtype, const Word* in, size_t count, float* out) {
  const Narrow type(dtype);
  size_t i = 0;
#if HWY_TARGET == HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  for (; dtype == DType::kFloat16 && i + kLanes <= count; i += kLanes) {
    const auto value =
        hn::PromoteTo(kF32, hn::LoadU(kF16, reinterpret_cast<const hwy::float16_t*>(in + i)));
    const auto is_finite = hn::Abs(value) <= hn::Set(kF32, FLT_MAX);
    hn::StoreU(hn::IfThenElse(is_finite, value, hn::BitCast(kF32, hn::Set(kI32, kNanBits))), kF32,
               out + i);
  }
#endif
  for (; i + kLanes <= count; i += kLanes) {
    const auto code = load_words(in + i);
    const auto bits = dtype == DType::kBFloat16 ? hn::ShiftLeft<16>(code) : widen_lanes(type, code);
    hn::StoreU(hn::BitCast(kF32, bits), kF32, out + i);
  }
  scalar::widen(dtype, in + i, count - i, out + i);
}

template <class Word>
void narrow_words(DType dtype, const float* in, size_t count, Word* out) {
  const Narrow type(dtype);
  size_t i = 0;
#if HWY_TARGET == HWY_AVX2 && !defined(HWY_DISABLE_F16C)
  for (; dtype == DType::kFloat16 && i + kLanes <= count; i += kLanes) {
    hn::StoreU(hn::DemoteTo(kF16, hn::LoadU(kF32, in + i)), kF16,
               reinterpret_cast<hwy::float16_t*>(out + i));
  }
#endif
  for (; i + kLanes <= count; i += kLanes) {
    store_words(narrow_lanes(type, hn::LoadU(kF32, in + i)), out + i);
  }
  scalar::narrow(dtype, in + i, count - i, out + i);
}

void widen_any(DType dtype, const void* in, size_t count, float* out) {
  if (size_of(dtype) == 1) {
    widen_words(dtype, static_cast<const uint8_t*>(in), count, out);
  } else {
    widen_words(dtype, static_cast<const uint16_t*>(in), count, out);
  }
}

void narrow_any(DType dtype, const float* in, size_t count, void* out) {
  if (size_of(dtype) == 1) {
    narrow_words(dtype, in, count, static_cast<uint8_t*>(out));
  } else {
    narrow_words(dtype, in, count, static_cast<uint16_t*>(out));
  }
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(widen_any);
HWY_EXPORT(narrow_any);

void widen(DType dtype, const void* in, size_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(widen_any)(dtype, in, count, out);
}

void narrow(DType dtype, const float* in, size_t count, void* out) {
  HWY_DYNAMIC_DISPATCH(narrow_any)(dtype, in, count, out);
}

void scalar::widen(DType dtype, const void* in, size_t count, float* out) {
  const Narrow type(dtype);
  const int32_t sign_mask = 1 << type.sign_shift;
  for (size_t i = 0; i < count; ++i) {
    const int32_t code = type.sign_shift == 7 ? load<uint8_t>(in, i) : load<uint16_t>(in, i);
    const int32_t magnitude = code & ~sign_mask;
    if (dtype == DType::kBFloat16) {
      out[i] = std::bit_cast<float>(code << 16);
    } else if (type.has_negative_zero ? magnitude > type.max : code == sign_mask) {
      out[i] = std::bit_cast<float>(kNanBits);
    } else {
      const float value =
          magnitude < type.first_normal
              ? std::bit_cast<float>(type.magic + magnitude) - std::bit_cast<float>(type.magic)
              : std::bit_cast<float>((magnitude << type.shift) + type.rebias);
      out[i] = code == magnitude ? value : -value;
    }
  }
}

void scalar::narrow(DType dtype, const float* in, size_t count, void* out) {
  const Narrow type(dtype);
  for (size_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<int32_t>(in[i]);
    const int32_t rebiased = (bits & INT32_MAX) - type.rebias;
    int32_t code = 0;
    if (rebiased < 1 << 23) {
      const float sum = std::bit_cast<float>(bits & INT32_MAX) + std::bit_cast<float>(type.magic);
      code = std::bit_cast<int32_t>(sum) - type.magic;
    } else {
      const int32_t odd = (rebiased >> type.shift) & 1;
      code = (rebiased + (1 << (type.shift - 1)) - 1 + odd) >> type.shift;
    }
    if (bits < 0 && (code != 0 || type.has_negative_zero)) code |= 1 << type.sign_shift;
    if (type.sign_shift == 7) {
      store(static_cast<uint8_t>(code), out, i);
    } else {
      store(static_cast<uint16_t>(code), out, i);
    }
  }
}

}  // namespace shoestring
#endif
