#include "codecs/auto/forecast.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/quantize.h"

namespace shoestring {
namespace {

// Contexts are an octave wide, and the lowest takes in all below.
constexpr int kContexts = 8;
constexpr int kAverageContext = 5;

// Sorts the sample by the scale of each value's row and column, as the sample itself shows them.
std::array<std::vector<uint16_t>, kContexts> split(const Tile& tile, size_t stride,
                                                   std::span<const uint16_t> sample, uint16_t top) {
  const auto for_each = [&](const auto& visit) {
    size_t row = 0;
    size_t column = 0;
    for (const uint16_t bin : sample) {
      // The bin as a float32 in (0, 1], without leaving the integers.
      const int bits = std::clamp(bin - top, -16 * 20, 0) + (127 * 16);
      visit(bin, std::bit_cast<float>(bits << 19), row, column);
      column += stride;
      row += column >= tile.width ? 1 : 0;
      column -= column >= tile.width ? tile.width : 0;
    }
  };
  std::vector<float> rows(tile.rows());
  std::vector<float> columns(tile.width);
  for_each([&](uint16_t /*bin*/, float size, size_t row, size_t column) {
    rows[row] += size;
    columns[column] += size;
  });
  const float total = std::reduce(rows.begin(), rows.end());
  const float unit = static_cast<float>(tile.count) / (total * total);

  std::array<std::vector<uint16_t>, kContexts> contexts;
  for (std::vector<uint16_t>& context : contexts) context.reserve(sample.size());
  for_each([&](uint16_t bin, float size, size_t row, size_t column) {
    // A value must not vote for its own context.
    const float scale = (rows[row] - size) * (columns[column] - size) * unit;
    const int octave = (std::bit_cast<int32_t>(scale) >> 23) - 127;
    contexts[static_cast<size_t>(std::clamp(octave + kAverageContext, 0, kContexts - 1))].push_back(
        bin);
  });
  return contexts;
}

}  // namespace

size_t Forecast::stride(const Tile& tile) {
  constexpr size_t kSampleSize = 1024;
  constexpr size_t kLongestStride = 63;
  size_t stride = std::clamp<size_t>(tile.count / kSampleSize, 1, kLongestStride);
  while (std::gcd(stride, tile.width) != 1) --stride;
  return stride;
}

Forecast::Forecast(const Tile& tile, size_t value_size, std::span<const uint16_t> sample,
                   double peak)
    : weight_(static_cast<double>(tile.count) / static_cast<double>(sample.size())),
      verbatim_bits_(8.0 * static_cast<double>(value_size)),
      peak_(peak) {
  const uint16_t top = Histogram::bin_of(peak);
  if (top == 0) return;
  // The sample may have missed the peak, but there it is.
  if (std::ranges::max(sample) < top) contexts_.emplace_back(std::span(&top, 1), 1, tile.count);

  // Lines need a few samples each to show their scale.
  if (sample.size() < 3 * (tile.rows() + tile.width)) {
    contexts_.emplace_back(sample, weight_, tile.count);
    return;
  }
  for (const std::vector<uint16_t>& context : split(tile, stride(tile), sample, top)) {
    const double count = weight_ * static_cast<double>(context.size());
    if (!context.empty()) contexts_.emplace_back(context, weight_, static_cast<size_t>(count));
  }
}

double Forecast::bytes(double step) const {
  double bits = 0;
  for (const Histogram& context : contexts_) {
    const auto bits_of = [&](double values, double bits_each) {
      return values <= 0 ? 0 : values * (std::log2(context.count() / values) + bits_each);
    };
    double rest = context.count_above((1 - kRounding) * step);
    if (rest == 0) continue;
    bits += bits_of(context.count() - rest, 0);
    // Levels 1, 2 and 3 singly, then by octaves, each with a sign and its bits within the octave.
    for (int32_t level = 1, low_bits = 0; rest > 0 && level < kTopLevel;) {
      if (level >= 4) low_bits = std::ilogb(level);
      level += 1 << low_bits;
      const double beyond = context.count_above((static_cast<float>(level) - kRounding) * step);
      bits += bits_of(rest - beyond, 1 + low_bits);
      rest = beyond;
    }
    bits += bits_of(rest, verbatim_bits_);
  }
  return bits / 8;
}

double Forecast::error(double step, double unit) const {
  const double threshold = (1 - kRounding) * step;
  double error = 0;
  for (const Histogram& context : contexts_) {
    const double coded = context.count_above(threshold);
    if (coded > 0) error += coded * (step / unit) * (step / unit) / 12;
    error += context.squares_below(threshold, unit);
  }
  return error;
}

}  // namespace shoestring
