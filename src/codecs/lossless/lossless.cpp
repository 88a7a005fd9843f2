#include "codecs/lossless/lossless.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "base/dtype.h"
#include "base/hash.h"
#include "codecs/lossless/distance.h"
#include "codecs/lossless/planes.h"
#include "codecs/lossless/votes.h"

namespace shoestring {
namespace {

enum class Form : uint8_t { kPlanes = 0, kRunning = 1, kTokens = 2, kVoted = 3 };

// Up to these counts of changes, tables cost more than they are worth.
constexpr size_t kFew = 2048;
constexpr size_t kFewAtLeisure = 16384;

// Beyond this many changes, coding every value is smaller and quicker than listing them.
size_t most_listed(const Tile& tile) { return tile.count / 8; }

// Each bit that differs anywhere.
uint64_t find_flipped(const void* values, const void* base, size_t size, size_t count) {
  return with_word(size, [&]<class Word>(Word) -> uint64_t {
    Word flipped = 0;
    for (size_t i = 0; i < count; ++i)
      flipped |= static_cast<Word>(load<Word>(values, i) ^ load<Word>(base, i));
    return flipped;
  });
}

// The low bits that all values have in common with their base.
int find_shift(const Update& update, const Places& places) {
  const DType dtype = update.reference.dtype;
  UpdateReader reader(update);
  uint64_t flipped = 0;
  places.for_each_batch([&](const Batch& batch) {
    if (flipped % 2 != 0) return;
    places.load(batch, dtype, reader);
    flipped |= find_flipped(reader.goal, reader.base, size_of(dtype), batch.count);
  });
  return std::countr_zero(flipped);
}

uint32_t hash_tile(const Update& update, const Tile& tile) {
  Hasher hasher;
  UpdateReader reader(update);
  tile.for_each_run([&](const Run& run) {
    reader.read(run);
    hasher.add(reader.goal, run.count * size_of(update.reference.dtype));
  });
  return static_cast<uint32_t>(hasher.digest());
}

uint32_t check_of_list(const Places& places, size_t size) {
  Hasher hasher;
  hasher.add(places.offsets.data(), places.count() * sizeof(uint32_t));
  hasher.add(places.values.get(), places.count() * size);
  return static_cast<uint32_t>(hasher.digest());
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
  const bool has_base = update.reference.base.present();
  const size_t size = size_of(update.reference.dtype);
  std::optional<Places> listed =
      list_changes(update, tile, std::max(most_listed(tile), has_base ? kFew : 0));
  if (listed && !listed->are_listed()) return {};
  const size_t changed = listed ? listed->count() : SIZE_MAX;
  const bool is_sparse = changed <= most_listed(tile);
  const bool are_few =
      has_base && changed <= (is_sparse && !update.prefers_speed ? kFewAtLeisure : kFew);
  const Places places = listed && changed < tile.count ? std::move(*listed) : Places{tile};
  if (places.are_listed() && update.on_list) update.on_list(tile, places.changes());

  const bool is_checked = has_base && update.is_checked;
  const int shift = has_base ? find_shift(update, places) : 0;
  const auto finish_as = [&](Form form) {
    RangeEncoder out;
    out.raw(is_checked ? 1 : 0, 1);
    if (is_checked && form == Form::kVoted) {
      out.raw(check_of_list(places, size), 32);
    } else if (is_checked) {
      out.raw(hash_tile(update, tile), 32);
    }
    out.raw(places.are_listed() ? 1 : 0, 1);
    if (places.are_listed()) write_list(out, update.reference, places, update.prefers_speed);
    out.raw(static_cast<uint64_t>(form), 2);
    if (form == Form::kPlanes) write_planes(out, update, places);
    if (form == Form::kRunning) write_running(out, update, places, shift);
    if (form == Form::kTokens) write_tokens(out, update, places, shift);
    if (form == Form::kVoted) write_voted(out, update.reference, places, shift);
    return out.finish();
  };
  if (!has_base) return finish_as(Form::kPlanes);
  constexpr size_t kLeastVoted = 256;
  const bool is_voted = size <= 2 && changed >= kLeastVoted && changed <= tile.count / 16;
  const Form distances = is_voted ? Form::kVoted : are_few ? Form::kRunning : Form::kTokens;
  if (!are_far(update, places, {update.reference.dtype, shift})) return finish_as(distances);
  if (update.prefers_speed && !places.are_listed()) {
    if (const std::optional<bool> alone = are_smaller_alone(update, tile))
      return finish_as(*alone ? Form::kPlanes : distances);
  }
  Bytes bytes = finish_as(distances);
  Bytes planes = finish_as(Form::kPlanes);
  return planes.size() < bytes.size() ? std::move(planes) : std::move(bytes);
}

Producer read_values(RangeDecoder& in, Form form, const Reference& reference,
                     const Places& places) {
  switch (form) {
    case Form::kPlanes:
      return read_planes(in, reference, places);
    case Form::kRunning:
      return read_running(in, reference, places);
    case Form::kTokens:
      return read_tokens(in, reference, places);
    case Form::kVoted:
      break;
  }
  return read_voted(in, reference, places);
}

// Takes the tile's values, run by run.
using RunTaker = std::function<void(const Run&, const void*)>;

// Gives `take` the base with the listed values in their places.
void spread_out(const Reference& reference, const Places& places, const RunTaker& take) {
  const size_t size = size_of(reference.dtype);
  Block block;
  size_t next = 0;
  places.tile.for_each_run([&](const Run& run) {
    const void* base = reference.base.read(run.position, run.count, block);
    if (base != block.data()) std::memcpy(block.data(), base, run.count * size);
    with_word(size, [&]<class Word>(Word) {
      for (; next < places.count() && places.offsets[next] < run.offset + run.count; ++next) {
        store(load<Word>(places.values.get(), next), block.data(),
              places.offsets[next] - run.offset);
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

void deliver_listed(const Reference& reference, const Places& places, const RunTaker& check,
                    Sink& sink) {
  const size_t size = size_of(reference.dtype);
  if (!is_float(reference.dtype)) {
    spread_out(reference, places, [&](const Run& run, const void* spread) {
      if (check) check(run, spread);
      sink.put(run, spread);
    });
    return;
  }
  if (check) spread_out(reference, places, check);
  sink.keep_base();
  places.for_each_batch([&](const Batch& batch) {
    sink.change({batch.count, batch.positions, &places.values[batch.first * size],
                 &places.base[batch.first * size]});
  });
}

void decode_stream(RangeDecoder in, const Reference& reference, const Tile& tile, Sink& sink) {
  const size_t size = size_of(reference.dtype);
  const bool is_checked = in.raw(1) != 0;
  const uint64_t expected = is_checked ? in.raw(32) : 0;
  Places places = in.raw(1) != 0 ? read_list(in, reference, tile) : Places{tile};
  const auto form = static_cast<Form>(in.raw(2));
  const Producer produce = read_values(in, form, reference, places);

  Hasher hasher;
  RunTaker check;
  if (is_checked && form != Form::kVoted)
    check = [&](const Run& run, const void* values) { hasher.add(values, run.count * size); };
  if (places.are_listed()) {
    places.values = allocate<uint8_t>(places.count() * size);
    places.for_each_batch([&](const Batch& batch) {
      produce(batch, &places.base[batch.first * size], &places.values[batch.first * size]);
    });
    deliver_listed(reference, places, check, sink);
  } else {
    deliver_all(reference, places, produce, check, sink);
  }
  in.finish();
  if (!is_checked) return;
  if (expected != (check ? static_cast<uint32_t>(hasher.digest()) : check_of_list(places, size)))
    throw_malformed("the patched values are not those that were packed");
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
