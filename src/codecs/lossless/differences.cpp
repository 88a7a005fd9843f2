#include "codecs/lossless/differences.h"

#include <cstring>

#include "base/dtype.h"
#include "codecs/lossless/bands.h"
#include "codecs/lossless/distance.h"
#include "kernels/raw_bits.h"
#include "kernels/running_code.h"
#include "kernels/symbols.h"

namespace shoestring {
namespace {

using Distances = std::array<int64_t, kBlock>;
using NarrowDistances = std::array<int32_t, kBlock>;  // for values of at most four bytes

template <class Visit>
void for_each_distance(const Update& update, const Places& places, const UlpDistance& metric,
                       const Visit& visit) {
  UpdateReader reader(update);
  Distances distances;
  places.for_each_batch([&](const Batch& batch) {
    places.load(batch, update.reference.dtype, reader);
    metric.measure(reader.goal, reader.base, batch.count, distances.data());
    for (size_t i = 0; i < batch.count; ++i) visit(batch.first + i, distances[i]);
  });
}

// Rows without a change, as most of an embedding's are, take a table of their own.
// `is_idle(model, first, count)` codes whether a row is one. Returns the number of tables.
template <class IsIdle>
size_t mark_idle_rows(const Places& places, Preamble& preamble, const IsIdle& is_idle) {
  size_t tables = preamble.band_count;
  if (places.are_listed()) return tables;
  const Tile& tile = places.tile;
  std::array<BitModel, 2> models;
  bool idle = false;
  for (size_t first = 0; first < tile.count; first += tile.width) {
    const size_t count = std::min(tile.width, tile.count - first);
    idle = is_idle(models[idle ? 1 : 0], first, count);
    if (!idle) continue;
    std::fill_n(&preamble.bands[first], count, preamble.band_count);
    tables = preamble.band_count + 1;
  }
  return tables;
}

void write_narrow_tokens(const Update& update, const Places& places, const UlpDistance& metric,
                         uint8_t* symbols, BitWriter& bits) {
  UpdateReader reader(update);
  NarrowDistances distances;
  std::array<uint8_t, kBlock> low_bits;
  std::array<uint32_t, kBlock> rests;
  places.for_each_batch([&](const Batch& batch) {
    places.load(batch, update.reference.dtype, reader);
    metric.measure(reader.goal, reader.base, batch.count, distances.data());
    take_tokens(distances.data(), batch.count, symbols + batch.first, low_bits.data(),
                rests.data());
    bits.put_all(rests.data(), low_bits.data(), batch.count);
  });
}

// What a token's symbol stands for.
struct Bucket {
  uint64_t least;
  int low_bits;
  uint32_t mask;  // of those, if they are at most 32
};
using Buckets = std::array<Bucket, 256>;

Buckets buckets_of(int precision) {
  Buckets buckets{};
  for (int symbol = 0; Bucket& bucket : buckets) {
    const int number = ++symbol / 2;
    bucket.low_bits = std::clamp((number >> precision) - 1, 0, 62);
    bucket.least = static_cast<uint64_t>(number - (bucket.low_bits << precision))
                   << bucket.low_bits;
    bucket.mask = static_cast<uint32_t>((uint64_t{1} << bucket.low_bits) - 1);
  }
  return buckets;
}

Distances read_distances(ByteSpan symbols, const Buckets& buckets, BitReader& rest) {
  Distances distances;
  BitReader bits = rest;
  for (size_t i = 0; i < symbols.size(); ++i) {
    const Bucket& bucket = buckets[symbols[i]];
    distances[i] = with_sign(bucket.least + bits.get_wide(bucket.low_bits), symbols[i] % 2 != 0);
  }
  rest = bits;
  return distances;
}

// The same where each has at most 32 low bits, and `rest` has that many for all.
NarrowDistances read_narrow_distances(ByteSpan symbols, const Buckets& buckets, BitReader& rest) {
  NarrowDistances distances;
  BitReader bits = rest;
  for (size_t i = 0; i < symbols.size(); ++i) {
    const Bucket& bucket = buckets[symbols[i]];
    distances[i] = static_cast<int32_t>(bucket.least + (bits.peek_within() & bucket.mask));
    bits.skip(bucket.low_bits);
  }
  rest = bits;
  for (size_t i = 0; i < symbols.size(); ++i) {
    const uint32_t sign = 0 - (symbols[i] % 2U);
    distances[i] = static_cast<int32_t>((static_cast<uint32_t>(distances[i]) ^ sign) - sign);
  }
  return distances;
}

// A look at the first few values mostly settles it.
bool is_unchanged(UpdateReader& reader, DType dtype, size_t position, size_t count) {
  constexpr size_t kFirstLook = 16;
  return std::ranges::all_of(std::array{std::min(kFirstLook, count), count}, [&](size_t length) {
    reader.read({0, position, length});
    return std::memcmp(reader.goal, reader.base, length * size_of(dtype)) == 0;
  });
}

}  // namespace

Preamble write_preamble(RangeEncoder& out, const Reference& reference, const Places& places,
                        int shift, size_t most_bands) {
  out.number(static_cast<uint64_t>(shift));
  Bytes keys = places.exponents(reference);
  const Bands bands = Bands::fit(keys, most_bands);
  bands.write(out);
  bands.classify(keys);
  return {{reference.dtype, shift}, bands.count, std::move(keys)};
}

Preamble read_preamble(RangeDecoder& in, const Reference& reference, const Places& places) {
  const auto shift = static_cast<int>(in.number((8 * size_of(reference.dtype)) - 1));
  const Bands bands = Bands::read(in);
  Bytes keys = places.exponents(reference);
  bands.classify(keys);
  return {{reference.dtype, shift}, bands.count, std::move(keys)};
}

void write_running(RangeEncoder& out, const Update& update, const Places& places, int shift) {
  const Preamble preamble =
      write_preamble(out, update.reference, places, shift, (places.count() + 3) / 4);
  RunningCode magnitudes;
  BitModel signs;
  for_each_distance(update, places, preamble.metric, [&](size_t i, int64_t distance) {
    magnitudes.follow(preamble.bands[i]);
    magnitudes.write(out, magnitude_of(distance) - 1);
    out.bit(signs, distance < 0);
  });
}

Producer read_running(RangeDecoder& in, const Reference& reference, const Places& places) {
  return [&in, preamble = read_preamble(in, reference, places), magnitudes = RunningCode(),
          signs = BitModel()](const Batch& batch, const void* base, void* values) mutable {
    Distances distances;
    for (size_t i = 0; i < batch.count; ++i) {
      magnitudes.follow(preamble.bands[batch.first + i]);
      const uint64_t magnitude = magnitudes.read(in, 63) + 1;
      distances[i] = with_sign(magnitude, in.bit(signs));
    }
    preamble.metric.move(base, distances.data(), batch.count, values);
  };
}

void write_tokens(RangeEncoder& out, const Update& update, const Places& places, int shift) {
  constexpr size_t kValuesToATable = 512;
  const size_t count = places.count();
  const size_t size = size_of(update.reference.dtype);
  Preamble preamble = write_preamble(out, update.reference, places, shift, count / kValuesToATable);
  UpdateReader reader(update);
  const size_t tables =
      mark_idle_rows(places, preamble, [&](BitModel& model, size_t first, size_t length) {
        const size_t position = places.tile.position(first / places.tile.width, 0);
        const bool idle = is_unchanged(reader, update.reference.dtype, position, length);
        out.bit(model, idle);
        return idle;
      });

  const auto symbols = allocate<uint8_t>(count);
  BitWriter bits(8 * size * count);
  if (size <= sizeof(int32_t)) {
    write_narrow_tokens(update, places, preamble.metric, symbols.get(), bits);
  } else {
    for_each_distance(update, places, preamble.metric, [&](size_t i, int64_t distance) {
      const Token token = Token::of(distance, Token::precision(sizeof(int64_t)));
      symbols[i] = token.symbol;
      bits.put_wide(token.rest, token.low_bits);
    });
  }
  const uint8_t* contexts = preamble.bands.data();
  write_symbols(out, count_symbols(symbols.get(), contexts, count, tables), symbols.get(), contexts,
                count);
  out.section(bits.finish());
}

Producer read_tokens(RangeDecoder& in, const Reference& reference, const Places& places) {
  Preamble preamble = read_preamble(in, reference, places);
  const size_t tables = mark_idle_rows(
      places, preamble, [&](BitModel& model, size_t, size_t) { return in.bit(model); });
  Bytes symbols(places.count());
  read_symbols(in, 256, tables, preamble.bands.data(), symbols.size(), symbols.data());

  const size_t size = size_of(reference.dtype);
  return [metric = preamble.metric, symbols = std::move(symbols), rest = BitReader(in.section()),
          buckets = buckets_of(Token::precision(size)),
          size](const Batch& batch, const void* base, void* values) mutable {
    const std::span own(&symbols[batch.first], batch.count);
    if (size <= sizeof(int32_t) && rest.has(32 * batch.count)) {
      metric.move(base, read_narrow_distances(own, buckets, rest).data(), batch.count, values);
    } else {
      metric.move(base, read_distances(own, buckets, rest).data(), batch.count, values);
    }
    if (batch.first + batch.count == symbols.size()) rest.finish();
  };
}

}  // namespace shoestring
