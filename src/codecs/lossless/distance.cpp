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
int64_t as_signed(Word word) {
  return static_cast<std::make_signed_t<Word>>(word);
}

template <class Word>
Word high_bits(Word bits, int shift) {
  return static_cast<Word>((bits & kMagnitude<Word>) >> shift);
}

// Past zero, a float's place on its base's ruler is the complement of its magnitude.
template <class Word>
int64_t float_distance(Word value, Word base, int shift) {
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

}  // namespace

void Ruler::measure(const void* values, const void* base, size_t count,
                    int64_t* __restrict distances) const {
  with_word(size_of(dtype), [&, shift = shift, floats = is_float(dtype)]<class Word>(Word) {
    for (size_t i = 0; i < count; ++i) {
      const auto to = load<Word>(values, i);
      const auto from = load<Word>(base, i);
      distances[i] = floats ? float_distance(to, from, shift)
                            : as_signed(static_cast<Word>(to - from)) >> shift;
    }
  });
}

void Ruler::move(const void* base, const int64_t* distances, size_t count, void* values) const {
  with_word(size_of(dtype), [=, shift = shift, floats = is_float(dtype)]<class Word>(Word) {
    for (size_t i = 0; i < count; ++i) {
      const auto from = load<Word>(base, i);
      const auto distance = static_cast<Word>(distances[i]);
      store(floats ? moved_float(from, distance, shift)
                   : static_cast<Word>(from + (distance << shift)),
            values, i);
    }
  });
}

}  // namespace shoestring
