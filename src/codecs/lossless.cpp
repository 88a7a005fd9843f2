// Each value becomes a word that is zero if it equals its base and small if it is near. The words
// are then coded one byte plane at a time, leaving out the zeros if they are most of the tile.
#include "codecs/lossless.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "base/bytes.h"
#include "base/dtype.h"
#include "codecs/plane.h"
#include "kernels/range_coder.h"
#include "kernels/symbols.h"

namespace shoestring {
namespace {

// A bijection between values and words, given the base's values.
template <class Word>
class Mapping {
 public:
  explicit Mapping(const Reference& reference)
      : is_float_(is_float(reference.dtype)),
        is_difference_(reference.base.present() || traits(reference.dtype).kind == Kind::kSigned) {}

  void to_words(const void* values, const void* base, size_t count, Word* words) const {
    for (size_t i = 0; i < count; ++i) {
      const auto value = load<Word>(values, i);
      if (is_difference_) {
        words[i] = zigzag(static_cast<Word>(rank(value) - rank(load<Word>(base, i))));
      } else {
        // With the sign moved to the bottom, the exponent fills the top plane.
        words[i] = is_float_ ? std::rotl(value, 1) : value;
      }
    }
  }

  void to_values(const Word* words, const void* base, size_t count, void* values) const {
    for (size_t i = 0; i < count; ++i) {
      if (is_difference_) {
        store(rank(static_cast<Word>(rank(load<Word>(base, i)) + unzigzag(words[i]))), values, i);
      } else {
        store(is_float_ ? std::rotr(words[i], 1) : words[i], values, i);
      }
    }
  }

 private:
  // Orders floats like two's complement integers. It is its own inverse.
  Word rank(Word bits) const {
    constexpr Word kMagnitude = static_cast<Word>(~Word{0}) >> 1;
    return is_float_ && bits > kMagnitude ? static_cast<Word>(bits ^ kMagnitude) : bits;
  }

  bool is_float_;
  bool is_difference_;
};

// Writes the gaps between the words that are not zero, and moves those words to the front.
template <class Word>
void write_places(RangeEncoder& out, Word* words, size_t count, size_t changed) {
  out.number(changed - 1);
  NumberModel gaps;
  size_t next = 0;
  for (size_t i = 0, kept = 0; i < count; ++i) {
    if (words[i] == 0) continue;
    out.number(gaps, i - next);
    next = i + 1;
    words[kept++] = words[i];
  }
}

std::vector<uint32_t> read_places(RangeDecoder& in, size_t count) {
  std::vector<uint32_t> places(in.number(count - 1) + 1);
  NumberModel gaps;
  size_t next = 0;
  for (uint32_t& place : places) {
    next += in.number(gaps, count);
    if (next >= count) throw_malformed("a change lies outside its tile");
    place = static_cast<uint32_t>(next++);
  }
  return places;
}

template <class Word>
Bytes encode_words(const Update& update, const Tile& tile) {
  const Mapping<Word> mapping(update.reference);
  const auto buffer = allocate<Word>(tile.count);
  Word* words = buffer.get();
  UpdateReader reader(update);
  uint32_t changed = 0;
  Word bits_used = 0;
  tile.for_each_run([&](const Run& run) {
    reader.read(run);
    mapping.to_words(reader.goal, reader.base, run.count, words + run.offset);
  });
  for (size_t i = 0; i < tile.count; ++i) {
    changed += words[i] != 0 ? 1 : 0;
    bits_used |= words[i];
  }
  if (changed == 0) return {};

  RangeEncoder out;
  const bool sparse = changed <= tile.count / 8;
  out.raw(sparse ? 1 : 0, 1);
  if (sparse) write_places(out, words, tile.count, changed);

  const size_t count = sparse ? changed : tile.count;
  const size_t planes = divide_up(static_cast<size_t>(std::bit_width(bits_used)), 8);
  out.number(planes - 1);
  const auto plane = allocate<uint8_t>(count);
  for (size_t shift = 0; shift < 8 * planes; shift += 8) {
    std::transform(words, words + count, plane.get(),
                   [shift](Word word) { return static_cast<uint8_t>(word >> shift); });
    write_plane(out, plane.get(), count);
  }
  return out.finish();
}

template <class Word>
void decode_words(ByteSpan bytes, const Reference& reference, const Tile& tile, Sink& sink) {
  RangeDecoder in(bytes);
  const bool sparse = in.raw(1) != 0;
  const auto places = sparse ? read_places(in, tile.count) : std::vector<uint32_t>();

  const size_t count = sparse ? places.size() : tile.count;
  const size_t planes = in.number(sizeof(Word) - 1) + 1;
  const auto buffer = allocate_zeros<Word>(tile.count);
  Word* words = buffer.get();
  const auto plane = allocate<uint8_t>(count);
  for (size_t shift = 0; shift < 8 * planes; shift += 8) {
    read_plane(in, count, plane.get());
    std::transform(words, words + count, plane.get(), words, [shift](Word word, Word byte) {
      return static_cast<Word>(word | (byte << shift));
    });
  }
  in.finish();
  for (size_t i = places.size(); i-- > 0;) std::swap(words[i], words[places[i]]);

  const Mapping<Word> mapping(reference);
  Block base_scratch;
  Block values;
  tile.for_each_run([&](const Run& run) {
    const void* base = reference.base.read(run.position, run.count, base_scratch);
    mapping.to_values(words + run.offset, base, run.count, values.data());
    sink.put(run, values.data());
  });
}

// The entropy of the planes of a sample's changed words. A sample's entropy errs low by itself,
// and the number of changes is taken two deviations low.
template <class Word>
double floor_of_words(const Update& update, const Tile& tile) {
  constexpr size_t kSample = 512;
  const size_t count = std::min(std::clamp<size_t>(tile.count / 1024, 64, kSample), tile.count);
  std::array<size_t, kSample> positions{};
  for (size_t i = 0; i < count; ++i) {
    // Steps of the golden ratio spread evenly and fall in step with no row length.
    const uint64_t fraction = static_cast<uint32_t>(i * 0x9E3779B9);
    const size_t offset = count == tile.count ? i : (fraction * tile.count) >> 32;
    positions[i] = tile.position(offset / tile.width, offset % tile.width);
  }
  UpdateReader reader(update);
  reader.gather(positions.data(), count);
  std::array<Word, kSample> words{};
  Mapping<Word>(update.reference).to_words(reader.goal, reader.base, count, words.data());

  std::array<Counts, sizeof(Word)> planes{};
  double changed = 0;
  for (const uint64_t word : std::span(words).first(count)) {
    if (word == 0) continue;
    changed += 1;
    for (size_t i = 0; i < planes.size(); ++i) ++planes[i][(word >> (8 * i)) & 0xFF];
  }
  if (changed <= 4) return 0;
  double bits = 0;
  for (const Counts& plane : planes) bits += entropy_bits(plane);
  const double scale = static_cast<double>(tile.count) / static_cast<double>(count);
  return bits / 8 * scale * (1 - (2 / std::sqrt(changed)));
}

class Lossless final : public Codec {
 public:
  Bytes encode(const Update& update, const Tile& tile, double /*tolerance*/) const override {
    return with_word(size_of(update.reference.dtype),
                     [&]<class Word>(Word) { return encode_words<Word>(update, tile); });
  }

  void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
              Sink& sink) const override {
    if (bytes.empty()) {
      sink.keep_base();
      return;
    }
    with_word(size_of(reference.dtype),
              [&]<class Word>(Word) { decode_words<Word>(bytes, reference, tile, sink); });
  }
};

}  // namespace

const Codec& lossless_codec() {
  static const Lossless codec;
  return codec;
}

double lossless_floor(const Update& update, const Tile& tile) {
  return with_word(size_of(update.reference.dtype),
                   [&]<class Word>(Word) { return floor_of_words<Word>(update, tile); });
}

}  // namespace shoestring
