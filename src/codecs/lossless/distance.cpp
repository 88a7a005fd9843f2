#include "codecs/lossless/distance.h"

#include <type_traits>

#include "base/dtype.h"

namespace shoestring {
namespace {

template <class Word>
constexpr Word kMagnitude = static_cast<Word>(~Word{0}) >> 1;

// All ones if the top bit is set.
template <class Word>
Word spread_sign(Word word) {
  return static_cast<Word>(static_cast<std::make_signed_t<Word>>(word) >> (8 * sizeof(Word) - 1));
}

template <class Word>
auto as_signed(Word word) {
  return static_cast<std::make_signed_t<Word>>(word);
}

template <class Word>
Word high_bits(Word bits, int shift) {
  return static_cast<Word>((bits & kMagnitude<Word>) >> shift);
}

// Past zero, a float's place on its base's metric is the complement of its magnitude.
template <class Word>
auto float_distance(Word value, Word base, int shift) {
  const Word place = high_bits(value, shift) ^ spread_sign<Word>(value ^ base);
  return as_signed(static_cast<Word>(place - high_bits(base, shift)));
}

template <class Word>
Word moved_float(Word base, Word distance, int shift) {
  const auto place = static_cast<Word>(high_bits(base, shift) + distance);
  const Word crosses = spread_sign(place);
  const auto changing = static_cast<Word>(kMagnitude<Word> & (kMagnitude<Word> << shift));
  const auto high = static_cast<Word>(static_cast<Word>(place ^ crosses) << shift);
  return static_cast<Word>((high & changing) |
                           ((base ^ (crosses & ~kMagnitude<Word>)) & ~changing));
}

// As functions of their own with plain arguments, these loops are vectorised.
template <class Word, bool kFloats, class Distance>
void measure_all(const void* values, const void* base, size_t count, int shift,
                 Distance* __restrict distances) {
  for (size_t i = 0; i < count; ++i) {
    const auto to = load<Word>(values, i);
    const auto from = load<Word>(base, i);
    distances[i] =
        static_cast<Distance>(kFloats ? float_distance(to, from, shift)
                                      : as_signed(static_cast<Word>(to - from)) >> shift);
  }
}

template <class Word, bool kFloats, class Distance>
void move_all(const void* base, const Distance* distances, size_t count, int shift,
              void* __restrict values) {
  for (size_t i = 0; i < count; ++i) {
    const auto from = load<Word>(base, i);
    const auto distance = static_cast<Word>(distances[i]);
    store(kFloats ? moved_float(from, distance, shift)
                  : static_cast<Word>(from + (distance << shift)),
          values, i);
  }
}

}  // namespace

template <class Distance>
void UlpDistance::measure(const void* values, const void* base, size_t count,
                          Distance* distances) const {
  with_word(size_of(dtype), [&]<class Word>(Word) {
    const auto measure =
        is_float(dtype) ? measure_all<Word, true, Distance> : measure_all<Word, false, Distance>;
    measure(values, base, count, shift, distances);
  });
}

template <class Distance>
void UlpDistance::move(const void* base, const Distance* distances, size_t count,
                       void* values) const {
  with_word(size_of(dtype), [&]<class Word>(Word) {
    const auto move =
        is_float(dtype) ? move_all<Word, true, Distance> : move_all<Word, false, Distance>;
    move(base, distances, count, shift, values);
  });
}

template void UlpDistance::measure(const void*, const void*, size_t, int32_t*) const;
template void UlpDistance::measure(const void*, const void*, size_t, int64_t*) const;
template void UlpDistance::move(const void*, const int32_t*, size_t, void*) const;
template void UlpDistance::move(const void*, const int64_t*, size_t, void*) const;

}  // namespace shoestring
