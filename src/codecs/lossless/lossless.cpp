#include "codecs/lossless/lossless.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "base/dtype.h"
#include "base/hash.h"
#include "codecs/lossless/distance.h"
#include "codecs/lossless/planes.h"
#include "kernels/select.h"

namespace shoestring {
namespace {

enum class Form : uint8_t { kPlanes = 0, kRunning = 1, kTokens = 2 };

// How a tile differs from its base.
struct Comparison {
  Buffer<uint8_t> flags;  // 1 for each value that does
  size_t changed = 0;
  uint64_t flipped = 0;  // each bit that differs anywhere
  std::optional<uint32_t> check{};
};

template <class Word>
void compare_run(const void* values, const void* base, size_t count, uint8_t* __restrict flags,
                 Comparison& found) {
  Word flipped = 0;
  uint16_t changed = 0;
  for (size_t i = 0; i < count; ++i) {
    const Word bits = load<Word>(values, i) ^ load<Word>(base, i);
    flipped |= bits;
    flags[i] = bits != 0 ? 1 : 0;
    changed = static_cast<uint16_t>(changed + (bits != 0 ? 1 : 0));
  }
  found.flipped |= flipped;
  found.changed += changed;
}

// Beyond this many changes, coding every value is smaller and quicker than listing them.
size_t most_listed(const Tile& tile) { return tile.count / 8; }

// With no base, it stops once there are too many changes to list.
Comparison compare(const Update& update, const Tile& tile) {
  const size_t size = size_of(update.reference.dtype);
  const bool has_base = update.reference.base.present();
  const bool is_checked = has_base && update.is_checked;
  Comparison found{allocate<uint8_t>(tile.count)};
  Hasher hasher;
  UpdateReader reader(update);
  tile.for_each_run([&](const Run& run) {
    if (!has_base && found.changed > most_listed(tile)) return;
    tile.prefetch_after(run, update.values);
    tile.prefetch_after(run, update.reference.base);
    reader.read(run);
    with_word(size, [&]<class Word>(Word) {
      compare_run<Word>(reader.goal, reader.base, run.count, &found.flags[run.offset], found);
    });
    if (is_checked) hasher.add(reader.goal, run.count * size);
  });
  if (is_checked) found.check = static_cast<uint32_t>(hasher.digest());
  return found;
}

// Whether the values lie so far from the base that it may be of no use.
bool are_far(const Update& update, const Places& places, const UlpDistance& metric) {
  constexpr size_t kSample = 32;
  const Tile& tile = places.tile;
  std::array<size_t, kSample> positions{};
  for (size_t i = 0; i < kSample; ++i) {
    const size_t index = i * places.count() / kSample;
    const size_t offset = places.are_listed() ? places.offsets[index] : index;
    positions[i] = tile.position(offset / tile.width, offset % tile.width);
  }
  UpdateReader reader(update);
  reader.gather(positions.data(), kSample);
  std::array<int64_t, kSample> distances{};
  metric.measure(reader.goal, reader.base, kSample, distances.data());
  int bits = 0;
  int changed = 0;
  for (const int64_t distance : distances) {
    bits += static_cast<int>(std::bit_width(magnitude_of(distance))) + metric.shift;
    changed += distance != 0 ? 1 : 0;
    if (distance == 0) bits -= metric.shift;
  }
  const DTypeTraits& type = traits(metric.dtype);
  const int far =
      is_float(metric.dtype) ? type.format.mantissa_bits : 4 * static_cast<int>(type.size);
  return bits > changed * far;
}

Bytes encode_tile(const Update& update, const Tile& tile) {
  const Comparison found = compare(update, tile);
  if (found.changed == 0) return {};
  const bool has_base = update.reference.base.present();
  const bool is_sparse = found.changed <= most_listed(tile);
  // Up to these counts, tables cost more than they are worth.
  constexpr size_t kFew = 2048;
  constexpr size_t kFewAtLeisure = 16384;
  const size_t few = is_sparse && !update.prefers_speed ? kFewAtLeisure : kFew;
  const bool are_few = has_base && found.changed <= few;

  Places places{tile};
  if (is_sparse || (are_few && found.changed < tile.count)) {
    places.offsets.resize(found.changed);
    find_above(found.flags.get(), tile.count, 0, places.offsets.data());
    places.gather_base(update.reference);
  }
  RangeEncoder start;
  start.raw(found.check ? 1 : 0, 1);
  if (found.check) start.raw(*found.check, 32);
  start.raw(places.are_listed() ? 1 : 0, 1);
  if (places.are_listed()) write_list(start, update.reference, places, update.prefers_speed);

  const int shift = std::countr_zero(found.flipped);
  const auto finish_as = [&](Form form) {
    RangeEncoder out = start;
    out.raw(static_cast<uint64_t>(form), 2);
    if (form == Form::kPlanes) write_planes(out, update, places);
    if (form == Form::kRunning) write_running(out, update, places, shift);
    if (form == Form::kTokens) write_tokens(out, update, places, shift, found.flags.get());
    return out.finish();
  };
  if (!has_base) return finish_as(Form::kPlanes);
  const Form distances = are_few ? Form::kRunning : Form::kTokens;
  if (!are_far(update, places, {update.reference.dtype, shift})) return finish_as(distances);
  if (update.prefers_speed && !places.are_listed()) {
    if (const std::optional<bool> alone = are_smaller_alone(update, tile))
      return finish_as(*alone ? Form::kPlanes : distances);
  }
  Bytes bytes = finish_as(distances);
  Bytes planes = finish_as(Form::kPlanes);
  return planes.size() < bytes.size() ? std::move(planes) : std::move(bytes);
}

Producer read_values(RangeDecoder& in, const Reference& reference, const Places& places) {
  switch (static_cast<Form>(in.raw(2))) {
    case Form::kPlanes:
      return read_planes(in, reference, places);
    case Form::kRunning:
      return read_running(in, reference, places);
    case Form::kTokens:
      return read_tokens(in, reference, places);
  }
  throw_newer("a form of lossless tile");
}

// Takes the tile's values, run by run.
using RunTaker = std::function<void(const Run&, const void*)>;

// Gives `take` the base with the listed values in their places.
void spread_out(const Reference& reference, const Places& places, const void* values,
                const RunTaker& take) {
  const size_t size = size_of(reference.dtype);
  Block block;
  size_t next = 0;
  places.tile.for_each_run([&](const Run& run) {
    const void* base = reference.base.read(run.position, run.count, block);
    if (base != block.data()) std::memcpy(block.data(), base, run.count * size);
    with_word(size, [&]<class Word>(Word) {
      for (; next < places.count() && places.offsets[next] < run.offset + run.count; ++next) {
        store(load<Word>(values, next), block.data(), places.offsets[next] - run.offset);
      }
    });
    take(run, block.data());
  });
}

void deliver_all(const Reference& reference, const Places& places, const Producer& produce,
                 const RunTaker& check, Sink& sink) {
  Block base_scratch;
  Block scratch;
  places.for_each_batch([&](const Batch& batch) {
    void* values = sink.room_for(batch.run, scratch);
    produce(batch, places.base_of(reference, batch, base_scratch), values);
    if (check) check(batch.run, values);
    sink.put(batch.run, values);
  });
}

void deliver_listed(const Reference& reference, const Places& places, const Producer& produce,
                    const RunTaker& check, Sink& sink) {
  const size_t size = size_of(reference.dtype);
  const auto values = allocate<uint8_t>(places.count() * size);
  Block scratch;
  places.for_each_batch([&](const Batch& batch) {
    produce(batch, places.base_of(reference, batch, scratch), &values[batch.first * size]);
  });
  if (!is_float(reference.dtype)) {
    spread_out(reference, places, values.get(), [&](const Run& run, const void* spread) {
      if (check) check(run, spread);
      sink.put(run, spread);
    });
    return;
  }
  if (check) spread_out(reference, places, values.get(), check);
  sink.keep_base();
  places.for_each_batch([&](const Batch& batch) {
    sink.change({batch.count, batch.positions, &values[batch.first * size],
                 places.base_of(reference, batch, scratch)});
  });
}

void decode_stream(RangeDecoder in, const Reference& reference, const Tile& tile, Sink& sink) {
  const bool is_checked = in.raw(1) != 0;
  const uint64_t expected = is_checked ? in.raw(32) : 0;
  const Places places = in.raw(1) != 0 ? read_list(in, reference, tile) : Places{tile};
  const Producer produce = read_values(in, reference, places);

  Hasher hasher;
  const RunTaker check = [&](const Run& run, const void* values) {
    hasher.add(values, run.count * size_of(reference.dtype));
  };
  (places.are_listed() ? deliver_listed : deliver_all)(reference, places, produce,
                                                       is_checked ? check : nullptr, sink);
  in.finish();
  if (is_checked && static_cast<uint32_t>(hasher.digest()) != expected) {
    throw_malformed("the patched values are not those that were packed");
  }
}

class Lossless final : public Codec {
 public:
  Bytes encode(const Update& update, const Tile& tile, double /*tolerance*/) const override {
    return encode_tile(update, tile);
  }

  void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
              Sink& sink) const override {
    bytes.empty() ? sink.keep_base() : decode_stream(RangeDecoder(bytes), reference, tile, sink);
  }
};

}  // namespace

const Codec& lossless_codec() {
  static constexpr Lossless kCodec;
  return kCodec;
}

}  // namespace shoestring
