#include "kernels/tokens.h"

#include <array>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/tokens.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

void take_tokens_in_lanes(const int32_t* distances, size_t count, uint8_t* symbols,
                          uint8_t* low_bits, uint32_t* rests) {
  constexpr int kPrecision = Token::precision(sizeof(int32_t));
  const auto one = hn::Set(kU32, 1);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto distance = hn::LoadU(kI32, distances + i);
    const auto sign = hn::BitCast(kU32, hn::ShiftRight<31>(distance));
    const auto magnitude = (hn::BitCast(kU32, distance) ^ sign) - sign;
    // A float's exponent finds the top bit. With the next bit cleared, rounding cannot raise it.
    const auto wide = magnitude | hn::ShiftLeft<kPrecision>(one);
    const auto top = hn::BitCast(kI32, hn::AndNot(hn::ShiftRight<1>(wide), wide));
    const auto exponent = hn::ShiftRight<23>(magnitude_bits(hn::ConvertTo(kF32, top)));
    const auto low = hn::BitCast(kU32, exponent - hn::Set(kI32, 127 + kPrecision));
    const auto high = magnitude >> low;
    const auto bucket = hn::ShiftLeft<kPrecision>(low) + high;
    store_words(hn::BitCast(kI32, bucket + bucket + sign), symbols + i);
    store_words(hn::BitCast(kI32, low), low_bits + i);
    hn::StoreU(magnitude - (high << low), kU32, rests + i);
  }
  scalar::take_tokens(distances + i, count - i, symbols + i, low_bits + i, rests + i);
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(take_tokens_in_lanes);

void take_tokens(const int32_t* distances, size_t count, uint8_t* symbols, uint8_t* low_bits,
                 uint32_t* rests) {
  HWY_DYNAMIC_DISPATCH(take_tokens_in_lanes)(distances, count, symbols, low_bits, rests);
}

void scalar::take_tokens(const int32_t* distances, size_t count, uint8_t* symbols,
                         uint8_t* low_bits, uint32_t* rests) {
  for (size_t i = 0; i < count; ++i) {
    const Token token = Token::of(distances[i], Token::precision(sizeof(int32_t)));
    symbols[i] = token.symbol;
    low_bits[i] = static_cast<uint8_t>(token.low_bits);
    rests[i] = static_cast<uint32_t>(token.rest);
  }
}

}  // namespace shoestring
#endif
