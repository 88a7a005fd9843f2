#include "codecs/lossless/places.h"

#include <bit>
#include <cstring>
#include <utility>

#include "base/dtype.h"
#include "codecs/lossless/bands.h"
#include "kernels/members.h"
#include "kernels/rice_code.h"
#include "kernels/running_code.h"

namespace shoestring {
namespace {

// Calls `visit` with the bands of the base, a chunk at a time.
template <class Visit>
void for_each_chunk(const Reference& reference, const Tile& tile, const Bands& bands,
                    const Visit& visit) {
  alignas(64) std::array<uint8_t, BandChunk::kMost> map;
  size_t first = 0;
  size_t count = 0;
  const auto flush = [&] {
    const size_t padded = round_up(count, BandChunk::kGroup);
    std::fill_n(map.data() + count, padded - count, 0);
    visit(BandChunk{
        {map.data(), padded}, static_cast<uint32_t>(first), static_cast<uint32_t>(first + count)});
    first += std::exchange(count, 0);
  };
  Block scratch;
  tile.for_each_run([&](const Run& run) {
    if (count + run.count > map.size()) flush();
    if (tile.stride != tile.width) tile.prefetch_after(run, reference.base);
    take_bands(reference.dtype, reference.base.read(run.position, run.count, scratch), run.count,
               bands.lowest, static_cast<uint8_t>(bands.count - 1), &map[count]);
    count += run.count;
  });
  flush();
}

// Copies the offsets to `sorted`, and gives each band's part of that.
std::vector<std::span<uint32_t>> sort_by_band(std::span<const uint32_t> offsets, ByteSpan bands,
                                              size_t band_count, uint32_t* sorted) {
  std::array<uint32_t, Bands::kMost> next{};
  for (const uint8_t band : bands) ++next[band];
  std::vector<std::span<uint32_t>> parts;
  for (uint32_t start = 0; uint32_t& place : std::span(next).first(band_count)) {
    parts.emplace_back(sorted + start, place);
    start += std::exchange(place, start);
  }
  for (size_t i = 0; i < offsets.size(); ++i) sorted[next[bands[i]]++] = offsets[i];
  return parts;
}

}  // namespace

void Places::find_positions() {
  positions = allocate<size_t>(offsets.size());
  const Cells cells(tile);
  for (size_t i = 0; const uint32_t offset : offsets) positions[i++] = cells.position(offset);
}

void Places::gather_base(const Reference& reference) {
  const size_t size = size_of(reference.dtype);
  base = allocate<uint8_t>(offsets.size() * size);
  Block scratch;
  for_each_batch([&](const Batch& batch) {
    std::memcpy(&base[batch.first * size],
                reference.base.gather(batch.positions, batch.count, scratch), batch.count * size);
  });
}

void Places::load(const Batch& batch, DType dtype, UpdateReader& reader) const {
  if (!are_listed()) {
    reader.read(batch.run);
    return;
  }
  reader.goal = &values[batch.first * size_of(dtype)];
  reader.base = &base[batch.first * size_of(dtype)];
}

const void* Places::base_of(const Reference& reference, const Batch& batch, Block& scratch) const {
  return are_listed() ? &base[batch.first * size_of(reference.dtype)]
                      : reference.base.read(batch.run.position, batch.count, scratch);
}

Bytes Places::exponents(const Reference& reference) const {
  Bytes exponents(count());
  if (!has_exponents(reference)) return exponents;
  Block scratch;
  for_each_batch([&](const Batch& batch) {
    take_exponents(reference.dtype, base_of(reference, batch, scratch), batch.count,
                   &exponents[batch.first]);
  });
  return exponents;
}

std::optional<Places> list_changes(const Update& update, const Tile& tile, size_t most) {
  const size_t size = size_of(update.reference.dtype);
  const size_t room = std::min(most + kBlock, tile.count);
  const auto offsets = allocate<uint32_t>(room + kListSlack);
  Places places{tile, {}, {}, allocate<uint8_t>(room * size), allocate<uint8_t>(room * size)};
  size_t count = 0;
  UpdateReader reader(update);
  tile.for_each_run([&](const Run& run) {
    if (count > most) return;
    if (tile.stride != tile.width) {
      tile.prefetch_after(run, update.values);
      tile.prefetch_after(run, update.reference.base);
    }
    reader.read(run);
    const size_t first = count;
    count += find_changed(reader.goal, reader.base, size, run.count,
                          static_cast<uint32_t>(run.offset), &offsets[first]);
    with_word(size, [&]<class Word>(Word) {
      const auto pick = [&](const void* from, void* to) {
        for (size_t i = first, end = count, start = run.offset; i < end; ++i)
          store(load<Word>(from, offsets[i] - start), to, i);
      };
      pick(reader.goal, places.values.get());
      pick(reader.base, places.base.get());
    });
  });
  if (count > most) return std::nullopt;
  places.offsets.assign(offsets.get(), offsets.get() + count);
  places.find_positions();
  return places;
}

void write_list(RangeEncoder& out, const Reference& reference, const Places& places,
                bool prefers_speed) {
  Bytes keys = places.exponents(reference);
  // Each band takes a pass over the tile. The spare one holds the values too large to have changed.
  constexpr size_t kMostForSpeed = 11;
  const size_t most = std::min((keys.size() + 3) / 4, prefers_speed ? kMostForSpeed : Bands::kMost);
  const Bands bands = Bands::fit(keys, has_exponents(reference) ? most : 1, 1);
  bands.write(out);
  bands.classify(keys);
  const auto sorted = allocate<uint32_t>(keys.size());
  const auto ranks = sort_by_band(places.offsets, keys, bands.count, sorted.get());
  if (bands.count > 1) {
    std::vector<Members> all;
    all.reserve(bands.count);
    for (const auto& own : ranks) all.push_back({static_cast<uint8_t>(all.size()), own});
    for_each_chunk(reference, places.tile, bands,
                   [&](const BandChunk& chunk) { rank_members(chunk, all); });
  }

  NumberModel counts;
  RunningCode running;
  for (const auto& own : ranks) out.number(counts, own.size());
  for (size_t band = 0; band < bands.count; ++band) {
    const std::span<uint32_t> gaps = ranks[band];
    if (gaps.empty()) continue;
    // A Rice code takes a bit at least, which is too much where nearly every member has changed.
    const bool is_rice = prefers_speed && gaps.size() >= 256 && gaps.back() > 3 * gaps.size() / 2;
    for (uint32_t next = 0; uint32_t& gap : gaps) gap -= std::exchange(next, gap + 1);
    out.raw(is_rice ? 1 : 0, 1);
    if (is_rice) {
      write_rice_code(out, gaps);
    } else {
      running.follow(band);
      for (const uint32_t gap : gaps) running.write(out, gap);
    }
  }
}

Places read_list(RangeDecoder& in, const Reference& reference, const Tile& tile) {
  const auto refuse = [] { throw_malformed("a change lies outside its tile"); };
  const Bands bands = Bands::read(in);
  if (bands.count > 1 && !has_exponents(reference)) throw_malformed("bands need a float base");
  NumberModel counts;
  std::array<size_t, Bands::kMost + 1> starts{};
  for (size_t band = 0; band < bands.count; ++band) {
    starts[band + 1] = starts[band] + in.number(counts, tile.count - starts[band]);
  }
  Places places{tile, std::vector<uint32_t>(starts[bands.count])};
  if (places.offsets.empty()) throw_malformed("a list of changes is empty");

  std::vector<Members> all;
  RunningCode running;
  for (size_t band = 0; band < bands.count; ++band) {
    const auto ranks =
        std::span(places.offsets).subspan(starts[band], starts[band + 1] - starts[band]);
    if (ranks.empty()) continue;
    if (in.raw(1) != 0) {
      std::copy_n(read_rice_code(in, ranks.size()).get(), ranks.size(), ranks.begin());
    } else {
      running.follow(band);
      for (uint32_t& gap : ranks) {
        gap = static_cast<uint32_t>(running.read(in, std::bit_width(Tile::kMaxValues - 1)));
      }
    }
    uint64_t next = 0;
    for (uint32_t& rank : ranks) {
      next += rank;
      rank = static_cast<uint32_t>(next++);
    }
    if (next > tile.count) refuse();
    all.push_back({static_cast<uint8_t>(band), ranks});
  }
  if (bands.count > 1) {
    const auto placed = allocate<uint32_t>(places.offsets.size() + kListSlack);
    size_t count = 0;
    for_each_chunk(reference, tile, bands, [&](const BandChunk& chunk) {
      count += place_members(chunk, all, &placed[count]);
    });
    if (count != places.offsets.size()) refuse();
    std::copy_n(placed.get(), count, places.offsets.begin());
  }
  places.find_positions();
  places.gather_base(reference);
  return places;
}

}  // namespace shoestring
