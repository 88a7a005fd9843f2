#include "codecs/lossless/planes.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/dtype.h"
#include "base/memory.h"
#include "codecs/lossless/line_offsets.h"
#include "kernels/rans.h"
#include "kernels/raw_bits.h"
#include "kernels/symbols.h"

namespace shoestring {
namespace {

// In place of a plane's width in bits.
constexpr int kEntropyCoded = 9;
// Line offsets, and then a plane of any other kind.
constexpr int kOffsetByLines = 11;
constexpr int kKindBits = 4;

const uint8_t* one_context() {
  static std::array<uint8_t, Tile::kMaxValues> zeros;  // As a constant it would fill the binary.
  return zeros.data();
}

double sampled_entropy(const uint8_t* plane, size_t count) {
  const size_t stride = (count / 16384) | 1;
  Counts counts{};
  for (size_t i = 0; i < count; i += stride) ++counts[plane[i]];
  return entropy_bits(counts) * static_cast<double>(stride);
}

void subtract_from(uint8_t most, uint8_t* plane, size_t count) {
  for (size_t i = 0; i < count; ++i) plane[i] = static_cast<uint8_t>(most - plane[i]);
}

// Unless they stay as they are, bytes go as their distances below the greatest, which puts the rare
// small exponents last. Those are entropy coded, or take a fixed number of bits, maybe none.
void write_plane(RangeEncoder& out, uint8_t* plane, size_t count) {
  uint8_t least = UINT8_MAX;
  uint8_t most = 0;
  for (size_t i = 0; i < count; ++i) {
    least = std::min(least, plane[i]);
    most = std::max(most, plane[i]);
  }
  const auto span = static_cast<unsigned>(most - least);
  const int width = static_cast<int>(std::bit_width(span));
  const size_t packed_bits = count * static_cast<size_t>(width);
  const size_t table_bits = (32 * kRansStates) + (6 * size_t{span});
  // A gain of under 1% is not worth the time.
  const bool is_coded =
      packed_bits > table_bits &&
      sampled_entropy(plane, count) * 1.01 < static_cast<double>(packed_bits - table_bits);
  out.raw(static_cast<uint64_t>(is_coded ? kEntropyCoded : width), kKindBits);
  if (width == 8 && !is_coded) {
    out.attach(Bytes(plane, plane + count));
    return;
  }
  out.raw(most, 8);
  subtract_from(most, plane, count);
  if (is_coded) {
    write_symbols(out, count_symbols(plane, one_context(), count, 1), plane, one_context(), count);
  } else if (width > 0) {
    BitWriter bits(packed_bits);
    for (size_t i = 0; i < count; ++i) bits.put(plane[i], width);
    out.attach(bits.finish());
  }
}

// Returns the plane where it lies in the stream, or else in `room`.
const uint8_t* read_plane(RangeDecoder& in, int width, size_t count, uint8_t* room) {
  if (width > kEntropyCoded) throw_malformed("a byte plane has an unknown kind");
  if (width == 8) return in.attached(count).data();
  const auto most = static_cast<uint8_t>(in.raw(8));
  if (width == kEntropyCoded) {
    read_symbols(in, 256, 1, one_context(), count, room);
  } else if (width == 0) {
    std::fill_n(room, count, 0);
  } else {
    BitReader bits(in.attached(divide_up(count * static_cast<size_t>(width), 8)));
    for (size_t i = 0; i < count; ++i) room[i] = static_cast<uint8_t>(bits.get(width));
  }
  subtract_from(most, room, count);
  return room;
}

const uint8_t* read_any_plane(RangeDecoder& in, const Places& places, uint8_t* room) {
  const size_t count = places.count();
  const auto read_kind = [&] { return static_cast<int>(in.raw(kKindBits)); };
  const int kind = read_kind();
  if (kind != kOffsetByLines || places.are_listed()) return read_plane(in, kind, count, room);
  const LineOffsets offsets = LineOffsets::read(in, places.tile);
  const uint8_t* plane = read_plane(in, read_kind(), count, room);
  if (plane != room) std::copy_n(plane, count, room);
  offsets.add_to(room, count);
  return room;
}

// Spelled out, since compilers vectorise no rotation of narrow words.
template <class Word>
void split(Kind kind, const void* values, size_t count, uint8_t* __restrict planes, size_t stride) {
  std::array<Word, kBlock> words;
  std::memcpy(words.data(), values, count * sizeof(Word));
  for (size_t i = 0; kind == Kind::kFloat && i < count; ++i) {
    words[i] = static_cast<Word>((words[i] * 2) + (words[i] >> ((8 * sizeof(Word)) - 1)));
  }
  for (size_t i = 0; kind == Kind::kSigned && i < count; ++i) words[i] = zigzag(words[i]);
  for (size_t plane = 0; plane < sizeof(Word); ++plane, planes += stride) {
    for (size_t i = 0; i < count; ++i) {
      planes[i] = static_cast<uint8_t>(words[i]);
      words[i] = static_cast<Word>(words[i] >> 8);
    }
  }
}

using Planes = std::array<const uint8_t*, sizeof(uint64_t)>;

template <class Word>
void join(Kind kind, Planes planes, size_t first, size_t count, void* __restrict values) {
  for (size_t i = 0; i < count; ++i) {
    Word word = 0;
    for (size_t plane = 0; plane < sizeof(Word); ++plane) {
      word |= static_cast<Word>(Word{planes[plane][first + i]} << (8 * plane));
    }
    if (kind == Kind::kFloat) word = std::rotr(word, 1);
    if (kind == Kind::kSigned) word = unzigzag(word);
    store(word, values, i);
  }
}

}  // namespace

void split_into_planes(DType dtype, const void* values, size_t count, uint8_t* planes,
                       size_t stride) {
  with_word(size_of(dtype), [&]<class Word>(Word) {
    split<Word>(traits(dtype).kind, values, count, planes, stride);
  });
}

void write_planes(RangeEncoder& out, const Update& update, const Places& places) {
  const DType dtype = update.reference.dtype;
  const size_t count = places.count();
  const auto planes = allocate<uint8_t>(size_of(dtype) * count);
  UpdateReader reader(update);
  places.for_each_batch([&](const Batch& batch) {
    places.load(batch, update.reference.dtype, reader);
    split_into_planes(dtype, reader.goal, batch.count, &planes[batch.first], count);
  });
  for (size_t plane = 0; plane < size_of(dtype); ++plane) {
    uint8_t* bytes = &planes[plane * count];
    const bool has_exponents =
        is_float(dtype) && plane + 1 == size_of(dtype) && !places.are_listed();
    if (const auto offsets = has_exponents ? LineOffsets::fit(bytes, places.tile) : std::nullopt) {
      out.raw(kOffsetByLines, kKindBits);
      offsets->write(out);
      offsets->subtract_from(bytes, count);
    }
    write_plane(out, bytes, count);
  }
}

Producer read_planes(RangeDecoder& in, const Reference& reference, const Places& places) {
  const DType dtype = reference.dtype;
  const size_t count = places.count();
  const std::shared_ptr<uint8_t[]> room = allocate<uint8_t>(size_of(dtype) * count);
  Planes planes{};
  for (size_t plane = 0; plane < size_of(dtype); ++plane) {
    planes[plane] = read_any_plane(in, places, room.get() + (plane * count));
  }
  return [dtype, planes, room](const Batch& batch, const void* /*base*/, void* values) {
    with_word(size_of(dtype), [&]<class Word>(Word) {
      join<Word>(traits(dtype).kind, planes, batch.first, batch.count, values);
    });
  };
}

}  // namespace shoestring
