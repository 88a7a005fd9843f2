#include "codecs/lossless/votes.h"

#include <algorithm>
#include <cstdlib>

#include "base/dtype.h"
#include "codecs/lossless/bands.h"
#include "kernels/select.h"

namespace shoestring {
namespace {

// Calls `code(model, i, expected)` for each place, which gives whether that value falls. It is
// expected to go the way that its column has gone so far, the more surely the larger that vote is.
template <class Code>
void walk_votes(const Places& places, const Code& code) {
  constexpr int kMostVote = 7;
  std::array<int16_t, kBlock> votes{};
  std::array<BitModel, kMostVote + 1> models;
  const Cells cells(places.tile);
  for (size_t i = 0; const uint32_t offset : places.offsets) {
    int16_t& vote = votes[cells.column(offset)];
    const bool falls = code(models[static_cast<size_t>(std::abs(vote))], i++, vote < 0);
    const int next = vote + 1 - (2 * static_cast<int>(falls));
    vote = static_cast<int16_t>(std::min(std::max(next, -kMostVote), kMostVote));
  }
}

// Whether two values of one column go the same way often enough for votes to be worth their time.
bool do_columns_agree(const Places& places, const Bytes& falls) {
  constexpr size_t kSample = 4096;
  std::array<int32_t, kBlock> sums{};
  std::array<int32_t, kBlock> counts{};
  const Cells cells(places.tile);
  int64_t pairs = 0;
  int64_t lead = 0;  // of the pairs that agree over those that do not
  for (size_t i = 0; i < std::min(falls.size(), kSample); ++i) {
    const size_t column = cells.column(places.offsets[i]);
    const int way = 1 - (2 * falls[i]);
    pairs += counts[column]++;
    lead += int64_t{way} * std::exchange(sums[column], sums[column] + way);
  }
  return pairs >= 64 && lead * 12 > pairs;
}

// 1 for each place whose base is a negative float. A distance counts away from zero.
Bytes signs_of(DType dtype, const Places& places) {
  Bytes signs(places.count());
  if (!is_float(dtype)) return signs;
  with_word(size_of(dtype), [&, base = places.base.get()]<class Word>(Word) {
    for (size_t i = 0; uint8_t& sign : signs)
      sign = static_cast<uint8_t>(load<Word>(base, i++) >> ((8 * sizeof(Word)) - 1));
  });
  return signs;
}

// The places whose band is below `far_bands`.
std::vector<uint32_t> find_far(Bytes bands, uint8_t far_bands) {
  for (uint8_t& band : bands) band = band < far_bands ? 1 : 0;
  std::vector<uint32_t> far(bands.size());
  far.resize(find_above(bands.data(), bands.size(), 0, far.data()));
  return far;
}

// `falls` has a byte for each place, which is 1 if its value falls.
void write_ways(RangeEncoder& out, const Places& places, Bytes falls) {
  constexpr uint64_t kGathersBits = 0x0102040810204080;  // from eight bytes into the top one
  const bool has_votes = do_columns_agree(places, falls);
  out.raw(has_votes ? 1 : 0, 1);
  if (has_votes) {
    walk_votes(places, [&, own = falls.data()](BitModel& model, size_t i, bool expected) {
      out.bit(model, (own[i] != 0) != expected);
      return own[i] != 0;
    });
    return;
  }
  Bytes bits(divide_up(falls.size(), 8));
  falls.resize(8 * bits.size());
  for (size_t i = 0; uint8_t& byte : bits)
    byte = static_cast<uint8_t>((load<uint64_t>(falls.data(), i++) * kGathersBits) >> 56);
  out.attach(std::move(bits));
}

Bytes read_ways(RangeDecoder& stream, const Places& places) {
  Bytes falls(places.count());
  if (stream.raw(1) == 0) {
    const uint8_t* bits = stream.attached(divide_up(falls.size(), 8)).data();
    for (size_t i = 0; uint8_t& fall : falls) {
      fall = (bits[i / 8] >> (i % 8)) & 1;
      ++i;
    }
    return falls;
  }
  RangeDecoder in = stream;  // A local copy can stay in registers.
  walk_votes(places, [&, own = falls.data()](BitModel& model, size_t i, bool expected) {
    const bool is_falling = in.bit(model) != expected;
    own[i] = is_falling ? 1 : 0;
    return is_falling;
  });
  stream = in;
  return falls;
}

}  // namespace

void write_voted(RangeEncoder& out, const Reference& reference, const Places& places, int shift) {
  const size_t count = places.count();
  const Preamble preamble = write_preamble(out, reference, places, shift, Bands::kMost);
  const auto buffer = allocate<int32_t>(count);
  const int32_t* __restrict distances = buffer.get();
  preamble.metric.measure(places.values.get(), places.base.get(), count, buffer.get());

  uint8_t far_bands = 0;
  for (size_t i = 0; const uint8_t band : preamble.bands) {
    const auto is_far = static_cast<uint8_t>(std::abs(distances[i++]) > 1);
    far_bands = std::max(far_bands, static_cast<uint8_t>((band + 1) * is_far));
  }
  out.number(far_bands);
  std::array<NumberModel, Bands::kMost> models;
  for (const uint32_t i : find_far(preamble.bands, far_bands))
    out.number(models[preamble.bands[i]], magnitude_of(distances[i]) - 1);

  Bytes falls = signs_of(reference.dtype, places);
  for (size_t i = 0; uint8_t& fall : falls) fall ^= static_cast<uint8_t>(distances[i++] < 0);
  write_ways(out, places, std::move(falls));
}

Producer read_voted(RangeDecoder& stream, const Reference& reference, const Places& places) {
  if (!places.are_listed() || size_of(reference.dtype) > 2) throw_newer("a form of lossless tile");
  const Preamble preamble = read_preamble(stream, reference, places);
  const auto far_bands = static_cast<uint8_t>(stream.number(preamble.band_count));
  std::vector<int32_t> distances(places.count(), 1);
  std::array<NumberModel, Bands::kMost> models;
  RangeDecoder in = stream;
  for (const uint32_t i : find_far(preamble.bands, far_bands))
    distances[i] += static_cast<int32_t>(in.number(models[preamble.bands[i]], INT16_MAX));
  stream = in;

  const Bytes falls = read_ways(stream, places);
  const Bytes signs = signs_of(reference.dtype, places);
  for (size_t i = 0; int32_t& distance : distances) {
    distance = falls[i] != signs[i] ? -distance : distance;
    ++i;
  }
  return [metric = preamble.metric, distances = std::move(distances)](
             const Batch& batch, const void* base, void* values) {
    metric.move(base, &distances[batch.first], batch.count, values);
  };
}

}  // namespace shoestring
