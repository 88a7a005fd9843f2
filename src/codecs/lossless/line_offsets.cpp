#include "codecs/lossless/line_offsets.h"

#include <algorithm>
#include <numeric>

#include "base/bytes.h"
#include "kernels/symbols.h"

namespace shoestring {
namespace {

// What is left centres on this, well away from where bytes wrap around.
constexpr uint32_t kCentre = 128;
constexpr size_t kFewestLines = 16;
constexpr size_t kSampledRows = 64;
constexpr size_t kSampledValues = 4096;

uint32_t rounded_mean(size_t sum, size_t count) {
  return static_cast<uint32_t>((sum + (count / 2)) / count);
}

Bytes mean_of_columns(const uint8_t* plane, const Tile& tile) {
  const size_t whole_rows = tile.count / tile.width;
  const size_t taken = std::min(whole_rows, kSampledRows);
  std::vector<uint16_t> sums(tile.width);
  for (size_t i = 0; i < taken; ++i) {
    const uint8_t* row = plane + (scattered_index(i, taken, whole_rows) * tile.width);
    std::transform(row, row + tile.width, sums.begin(), sums.begin(),
                   [](uint8_t byte, uint16_t sum) { return static_cast<uint16_t>(sum + byte); });
  }
  // Their own mean is left to the rows, so that columns that are all alike round alike.
  const size_t centre = std::accumulate(sums.begin(), sums.end(), size_t{0}) / tile.width;
  Bytes means(tile.width);
  for (size_t i = 0; i < means.size(); ++i)
    means[i] = static_cast<uint8_t>(rounded_mean(sums[i] + (256 * taken) - centre, taken));
  return means;
}

Bytes mean_of_rows(const uint8_t* plane, const Tile& tile) {
  Bytes means(tile.rows());
  for (size_t row = 0; row < means.size(); ++row) {
    const uint8_t* bytes = plane + (row * tile.width);
    const size_t count = std::min(tile.width, tile.count - (row * tile.width));
    means[row] = static_cast<uint8_t>(
        rounded_mean(std::accumulate(bytes, bytes + count, 0U), count) - kCentre);
  }
  return means;
}

double bits_saved(const LineOffsets& offsets, const uint8_t* plane, const Tile& tile) {
  const size_t taken = std::min(tile.count, kSampledValues);
  Counts before{};
  Counts after{};
  for (size_t i = 0; i < taken; ++i) {
    const auto place = static_cast<uint32_t>(scattered_index(i, taken, tile.count));
    const uint32_t row = place / static_cast<uint32_t>(tile.width);
    ++before[plane[place]];
    ++after[static_cast<uint8_t>(plane[place] - offsets.rows[row] -
                                 offsets.columns[place - (row * tile.width)])];
  }
  return (entropy_bits(before) - entropy_bits(after)) * static_cast<double>(tile.count) /
         static_cast<double>(taken);
}

template <class Combine>
void combine_lines(const LineOffsets& offsets, uint8_t* __restrict plane, size_t count,
                   const Combine& combine) {
  const uint8_t* __restrict columns = offsets.columns.data();
  const size_t width = offsets.columns.size();
  for (const uint8_t row : offsets.rows) {
    const size_t length = std::min(width, count);
    for (size_t i = 0; i < length; ++i)
      plane[i] = static_cast<uint8_t>(combine(plane[i], row + columns[i]));
    plane += length;
    count -= length;
  }
}

}  // namespace

std::optional<LineOffsets> LineOffsets::fit(const uint8_t* plane, const Tile& tile) {
  if (std::min(tile.rows(), tile.width) < kFewestLines) return std::nullopt;
  LineOffsets offsets{mean_of_rows(plane, tile), mean_of_columns(plane, tile)};
  // A line takes about three bits, and a twentieth of a bit for each value is not worth the time.
  const size_t bits = (3 * (tile.rows() + tile.width)) + (tile.count / 20);
  const auto cost = static_cast<double>(bits);
  return bits_saved(offsets, plane, tile) > cost ? std::optional(std::move(offsets)) : std::nullopt;
}

LineOffsets LineOffsets::read(RangeDecoder& in, const Tile& tile) {
  LineOffsets offsets{Bytes(tile.rows()), Bytes(tile.width)};
  for (Bytes* lines : {&offsets.rows, &offsets.columns}) {
    NumberModel model;
    uint8_t last = 0;
    for (uint8_t& line : *lines)
      line = last = static_cast<uint8_t>(last + in.signed_number(model, 128));
  }
  return offsets;
}

void LineOffsets::write(RangeEncoder& out) const {
  for (const Bytes* lines : {&rows, &columns}) {
    NumberModel model;
    uint8_t last = 0;
    for (const uint8_t line : *lines)
      out.signed_number(model, static_cast<int8_t>(line - std::exchange(last, line)));
  }
}

void LineOffsets::subtract_from(uint8_t* plane, size_t count) const {
  combine_lines(*this, plane, count, std::minus<int>());
}

void LineOffsets::add_to(uint8_t* plane, size_t count) const {
  combine_lines(*this, plane, count, std::plus<int>());
}

}  // namespace shoestring
