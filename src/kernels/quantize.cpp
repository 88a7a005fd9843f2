#include "kernels/quantize.h"

#include <algorithm>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/quantize.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

#ifndef SHOESTRING_QUANTIZE_ONCE
#define SHOESTRING_QUANTIZE_ONCE
namespace shoestring {
namespace {

// The scalar twins, taking over at value `i` with the sums so far.
inline void quantize_from(size_t i, Differences row, size_t count, Rounding rounding,
                          uint8_t* tokens, uint32_t* column_sums, int32_t* large, Tally& tally) {
  for (; i < count; ++i) {
    const auto offset =
        std::bit_cast<float>(rounding.start - (static_cast<int32_t>(i) * rounding.fall));
    const auto level = static_cast<int32_t>(std::min<float>(row.magnitude(i) + offset, kTopLevel));
    const int32_t capped = level == kTopLevel ? 2 : std::min(level, Tally::kLevelCap);
    const bool negative = level != 0 && row.to[i] < row.from[i];
    tokens[i] = static_cast<uint8_t>((2 * bucket_of_level(level)) - (negative ? 1 : 0));
    column_sums[i] += static_cast<uint32_t>(capped);
    tally.levels += capped;
    tally.nonzeros += level != 0 ? 1 : 0;
    if (level >= kFirstLargeBucket) large[tally.large++] = level;
  }
}

inline void sum_excess_from(size_t i, Differences row, const uint8_t* tokens, size_t count,
                            Excess& excess) {
  for (; i < count; ++i) {
    const int32_t bucket = bucket_of_token(tokens[i]);
    if (bucket == 0 || bucket == kLastBucket) continue;
    const float magnitude = row.magnitude(i);
    const float above =
        magnitude - (bucket < kFirstLargeBucket ? static_cast<float>(bucket)
                                                : std::floor(magnitude + kRounding));
    (bucket == 1 ? excess.ones : excess.others) += 1;
    (bucket == 1 ? excess.of_ones : excess.of_others) +=
        static_cast<int32_t>(above * Excess::kUnit);
  }
}

}  // namespace
}  // namespace shoestring
#endif

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

HWY_INLINE VecI32 buckets_of(const uint8_t* tokens) {
  return hn::ShiftRight<1>(load_words(tokens) + hn::Set(kI32, 1));
}

Tally quantize_row(Differences row, size_t count, Rounding rounding, uint8_t* HWY_RESTRICT tokens,
                   uint32_t* HWY_RESTRICT column_sums, int32_t* HWY_RESTRICT large) {
  const float* HWY_RESTRICT to = row.to;
  const float* HWY_RESTRICT from = row.from;
  const auto scale = hn::Set(kF32, row.scale);
  const auto fall = hn::Set(kI32, static_cast<int32_t>(kLanes) * rounding.fall);
  auto offset = hn::Set(kI32, rounding.start) - (hn::Iota(kI32, 0) * hn::Set(kI32, rounding.fall));
  auto levels = hn::Zero(kI32);
  auto nonzeros = hn::Zero(kI32);
  size_t large_count = 0;
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes, offset -= fall) {
    const auto difference = hn::LoadU(kF32, to + i) - hn::LoadU(kF32, from + i);
    const auto rounded = (hn::Abs(difference) * scale) + hn::BitCast(kF32, offset);
    auto level = hn::ConvertTo(kI32, hn::Min(rounded, hn::Set(kF32, kTopLevel)));
    auto bucket = level;

    const auto is_large = level > hn::Set(kI32, kFirstLargeBucket - 1);
    if (HWY_UNLIKELY(!hn::AllFalse(kI32, is_large))) {
      const size_t mask = bits_of(is_large);
      hn::StoreU(collect(level, mask), kI32, large + large_count);
      large_count += hwy::PopCount(mask);
      const auto top_bits = hn::ShiftRight<21>(hn::BitCast(kI32, hn::ConvertTo(kF32, level)));
      bucket = hn::IfThenElse(is_large, top_bits - hn::Set(kI32, kBucketBias), level);
      level = hn::IfThenElse(level == hn::Set(kI32, kTopLevel), hn::Set(kI32, 2),
                             hn::Min(level, hn::Set(kI32, Tally::kLevelCap)));
    }
    const auto is_nonzero = hn::Min(level, hn::Set(kI32, 1));
    levels += level;
    nonzeros += is_nonzero;
    hn::StoreU(hn::LoadU(kU32, column_sums + i) + hn::BitCast(kU32, level), kU32, column_sums + i);
    store_words(bucket + bucket - (sign_bit(difference) & is_nonzero), tokens + i);
  }
  Tally tally{sum_of(levels), sum_of(nonzeros), large_count};
  quantize_from(i, row, count, rounding, tokens, column_sums, large, tally);
  return tally;
}

Excess sum_row_excess(Differences row, const uint8_t* tokens, size_t count) {
  const auto one = hn::Set(kI32, 1);
  auto ones = hn::Zero(kI32);
  auto of_ones = hn::Zero(kI32);
  auto others = hn::Zero(kI32);
  auto of_others = hn::Zero(kI32);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto bucket = buckets_of(tokens + i);
    const auto difference = hn::LoadU(kF32, row.to + i) - hn::LoadU(kF32, row.from + i);
    const auto magnitude = hn::Abs(difference) * hn::Set(kF32, row.scale);
    const auto is_small = hn::RebindMask(kF32, bucket < hn::Set(kI32, kFirstLargeBucket));
    const auto above = magnitude - hn::IfThenElse(is_small, hn::ConvertTo(kF32, bucket),
                                                  hn::Floor(magnitude + hn::Set(kF32, kRounding)));
    const auto excess =
        hn::ConvertTo(kI32, hn::IfThenElseZero(magnitude < hn::Set(kF32, kTopLevel), above) *
                                hn::Set(kF32, Excess::kUnit));
    const auto is_one = bucket == one;
    const auto is_other = hn::And(bucket > one, bucket < hn::Set(kI32, kLastBucket));
    ones += hn::IfThenElseZero(is_one, one);
    of_ones += hn::IfThenElseZero(is_one, excess);
    others += hn::IfThenElseZero(is_other, one);
    of_others += hn::IfThenElseZero(is_other, excess);
  }
  Excess excess{sum_of(ones), sum_of(of_ones), sum_of(others), sum_of(of_others)};
  sum_excess_from(i, row, tokens, count, excess);
  return excess;
}

void dequantize_row(const uint8_t* HWY_RESTRICT tokens, size_t count, Centroids centroids,
                    float* HWY_RESTRICT values) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto token = load_words(tokens + i);
    const auto level = hn::ConvertTo(kF32, buckets_of(tokens + i));
    const auto excess = hn::IfThenElse(level == hn::Set(kF32, 1), hn::Set(kF32, centroids.one),
                                       hn::Set(kF32, centroids.others));
    const auto magnitude = hn::IfThenZeroElse(level == hn::Zero(kF32), level + excess);
    hn::StoreU(hn::Xor(magnitude, hn::BitCast(kF32, hn::ShiftLeft<31>(token))), kF32, values + i);
  }
  scalar::dequantize(tokens + i, count - i, centroids, values + i);
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(quantize_row);
HWY_EXPORT(sum_row_excess);
HWY_EXPORT(dequantize_row);

Tally quantize(Differences row, size_t count, Rounding rounding, uint8_t* tokens,
               uint32_t* column_sums, int32_t* large) {
  return HWY_DYNAMIC_DISPATCH(quantize_row)(row, count, rounding, tokens, column_sums, large);
}

Excess sum_excess(Differences row, const uint8_t* tokens, size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_row_excess)(row, tokens, count);
}

void dequantize(const uint8_t* tokens, size_t count, Centroids centroids, float* values) {
  HWY_DYNAMIC_DISPATCH(dequantize_row)(tokens, count, centroids, values);
}

Tally scalar::quantize(Differences row, size_t count, Rounding rounding, uint8_t* tokens,
                       uint32_t* column_sums, int32_t* large) {
  Tally tally;
  quantize_from(0, row, count, rounding, tokens, column_sums, large, tally);
  return tally;
}

Excess scalar::sum_excess(Differences row, const uint8_t* tokens, size_t count) {
  Excess excess;
  sum_excess_from(0, row, tokens, count, excess);
  return excess;
}

void scalar::dequantize(const uint8_t* tokens, size_t count, Centroids centroids, float* values) {
  for (size_t i = 0; i < count; ++i) {
    const auto level = static_cast<float>(bucket_of_token(tokens[i]));
    values[i] = level == 0 ? 0 : centroids.place(level, is_negative(tokens[i]));
  }
}

}  // namespace shoestring
#endif
