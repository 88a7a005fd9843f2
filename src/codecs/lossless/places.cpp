#include "codecs/lossless/places.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "base/dtype.h"
#include "codecs/lossless/bands.h"
#include "kernels/members.h"
#include "kernels/rice_code.h"
#include "kernels/running_code.h"

namespace shoestring {
namespace {

// Takes each band's members through the tile with `convert`. Returns whether none is left pending.
bool convert_all(const Reference& reference, const Tile& tile, const Bands& bands,
                 std::span<Members> all, void (*convert)(const BandChunk&, Members&)) {
  alignas(64) std::array<uint8_t, BandChunk::kMost> map;
  size_t first = 0;
  size_t count = 0;
  const auto flush = [&] {
    const size_t padded = round_up(count, BandChunk::kGroup);
    std::fill_n(map.data() + count, padded - count, UINT8_MAX);
    const BandChunk chunk{
        {map.data(), padded}, static_cast<uint32_t>(first), static_cast<uint32_t>(first + count)};
    for (Members& members : all) {
      if (!members.pending.empty()) convert(chunk, members);
    }
    first += std::exchange(count, 0);
  };
  Block scratch;
  tile.for_each_run([&](const Run& run) {
    if (count + run.count > map.size()) flush();
    tile.prefetch_after(run, reference.base);
    take_bands(reference.dtype, reference.base.read(run.position, run.count, scratch), run.count,
               bands.lowest, static_cast<uint8_t>(bands.count - 1), &map[count]);
    count += run.count;
  });
  flush();
  return std::ranges::all_of(all, [](const Members& members) { return members.pending.empty(); });
}

// By two digits, since a comparison sort would take longer than all else.
void sort_offsets(std::vector<uint32_t>& offsets) {
  constexpr int kDigitBits = std::bit_width(Tile::kMaxValues - 1) / 2;
  constexpr uint32_t kDigits = 1U << kDigitBits;
  std::vector<uint32_t> sorted(offsets.size());
  for (const int shift : {0, kDigitBits}) {
    std::array<uint32_t, kDigits> next{};
    for (const uint32_t offset : offsets) ++next[(offset >> shift) % kDigits];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
    for (const uint32_t offset : offsets) sorted[next[(offset >> shift) % kDigits]++] = offset;
    offsets.swap(sorted);
  }
}

}  // namespace

void Places::gather_base(const Reference& reference) {
  const size_t size = size_of(reference.dtype);
  const auto width = static_cast<uint32_t>(tile.width);
  positions = allocate<size_t>(offsets.size());
  for (size_t i = 0; i < offsets.size(); ++i) {
    positions[i] = tile.stride == width ? tile.first + offsets[i]
                                        : tile.position(offsets[i] / width, offsets[i] % width);
  }
  base = allocate<uint8_t>(offsets.size() * size);
  Block scratch;
  for (size_t first = 0; first < offsets.size(); first += kBlock) {
    const size_t count = std::min(kBlock, offsets.size() - first);
    std::memcpy(&base[first * size], reference.base.gather(&positions[first], count, scratch),
                count * size);
  }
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

void write_list(RangeEncoder& out, const Reference& reference, const Places& places,
                bool prefers_speed) {
  Bytes keys = places.exponents(reference);
  // Each band takes a pass over the tile. The spare one holds the values too large to have changed.
  constexpr size_t kMostForSpeed = 11;
  const size_t most = std::min((keys.size() + 3) / 4, prefers_speed ? kMostForSpeed : Bands::kMost);
  const Bands bands = Bands::fit(keys, has_exponents(reference) ? most : 1, 1);
  bands.write(out);
  bands.classify(keys);
  std::vector<std::vector<uint32_t>> ranks(bands.count);
  for (size_t i = 0; i < keys.size(); ++i) ranks[keys[i]].push_back(places.offsets[i]);
  if (bands.count > 1) {
    std::vector<Members> all;
    all.reserve(bands.count);
    for (auto& own : ranks) all.push_back({static_cast<uint8_t>(all.size()), own});
    convert_all(reference, places.tile, bands, all, rank_members);
  }

  NumberModel counts;
  RunningCode running;
  for (const auto& own : ranks) out.number(counts, own.size());
  for (size_t band = 0; band < bands.count; ++band) {
    std::vector<uint32_t>& gaps = ranks[band];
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
    if (!convert_all(reference, tile, bands, all, place_members)) refuse();
    sort_offsets(places.offsets);
  }
  places.gather_base(reference);
  return places;
}

}  // namespace shoestring
