#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

#include "base/dtype.h"
#include "codecs/lossless/bands.h"
#include "codecs/lossless/distance.h"
#include "codecs/lossless/lossless.h"
#include "codecs/lossless/planes.h"
#include "kernels/symbols.h"

namespace shoestring {
namespace {

constexpr size_t kSample = kBlock;

// The changed ones among some of a tile's values, and their bases.
struct Sample {
  Sample(const Update& update, const Tile& tile, size_t taken) : dtype(update.reference.dtype) {
    std::array<size_t, kSample> positions{};
    for (size_t i = 0; i < taken; ++i) {
      const size_t offset = scattered_index(i, taken, tile.count);
      positions[i] = tile.position(offset / tile.width, offset % tile.width);
    }
    UpdateReader reader(update);
    reader.gather(positions.data(), taken);
    const size_t size = size_of(dtype);
    for (size_t i = 0; i < taken; ++i) {
      const uint64_t to = load_word(reader.goal, size, i);
      const uint64_t from = load_word(reader.base, size, i);
      if (to == from) continue;
      flipped |= to ^ from;
      store_word(to, values.data(), size, count);
      store_word(from, base.data(), size, count++);
    }
  }

  DType dtype;
  size_t count = 0;
  uint64_t flipped = 0;
  std::array<uint64_t, kSample> values;
  std::array<uint64_t, kSample> base;
};

// What a sample's entropy falls short of the true one by, after Miller and Madow.
double shortfall_bits(const Counts& counts) {
  const auto seen =
      static_cast<double>(counts.size()) - static_cast<double>(std::ranges::count(counts, 0U));
  return std::max(seen - 1, 0.0) / (2 * std::numbers::ln2);
}

double bits_as_planes(const Sample& sample, bool is_unbiased = false) {
  std::array<uint8_t, kSample * sizeof(uint64_t)> planes;
  split_into_planes(sample.dtype, sample.values.data(), sample.count, planes.data(), kSample);
  double bits = 0;
  for (size_t plane = 0; plane < size_of(sample.dtype); ++plane) {
    Counts counts{};
    for (size_t i = 0; i < sample.count; ++i) ++counts[planes[(plane * kSample) + i]];
    bits += entropy_bits(counts) + (is_unbiased ? shortfall_bits(counts) : 0);
  }
  return bits;
}

double bits_as_distances(const Sample& sample, bool is_unbiased = false) {
  std::array<int64_t, kSample> distances;
  const UlpDistance metric{sample.dtype, std::countr_zero(sample.flipped)};
  metric.measure(sample.values.data(), sample.base.data(), sample.count, distances.data());
  std::array<uint8_t, kSample> exponents{};
  if (is_float(sample.dtype)) {
    take_exponents(sample.dtype, sample.base.data(), sample.count, exponents.data());
  }
  std::vector<Counts> counts(Bands::kMost / 2);
  double bits = 0;
  for (size_t i = 0; i < sample.count; ++i) {
    const Token token = Token::of(distances[i], Token::precision(size_of(sample.dtype)));
    ++counts[exponents[i] % counts.size()][token.symbol];
    bits += token.low_bits;
  }
  for (const Counts& band : counts)
    bits += entropy_bits(band) + (is_unbiased ? shortfall_bits(band) : 0);
  return bits;
}

}  // namespace

// A sample's entropy errs low by itself, and the number of changes is taken two deviations low.
double lossless_floor(const Update& update, const Tile& tile) {
  const size_t taken = std::min(std::clamp<size_t>(tile.count / 1024, 64, 512), tile.count);
  const Sample sample(update, tile, taken);
  if (sample.count <= 4) return 0;
  double bits = bits_as_planes(sample);
  if (update.reference.base.present()) bits = std::min(bits, bits_as_distances(sample));
  const double scale = static_cast<double>(tile.count) / static_cast<double>(taken);
  return bits / 8 * scale * (1 - (2 / std::sqrt(sample.count)));
}

std::optional<bool> are_smaller_alone(const Update& update, const Tile& tile) {
  const size_t taken = std::min(kSample, tile.count);
  const Sample sample(update, tile, taken);
  if (sample.count < taken - (taken / 64)) return std::nullopt;
  return bits_as_planes(sample, true) < bits_as_distances(sample, true);
}

}  // namespace shoestring
