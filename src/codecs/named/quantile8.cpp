// "quantile8": buckets that hold equally many values, each decoded as their mean. Half of the
// borders are spaced evenly instead, so that no bucket is wide; upstream's are all quantiles.
#include <algorithm>
#include <cmath>

#include "codecs/named/codebook.h"
#include "kernels/buckets.h"
#include "kernels/sort.h"

namespace shoestring {
namespace {

// Quantiles 0 to `parts` of values that are not empty, in upstream's arithmetic.
std::vector<float> quantiles_of(std::vector<float> values, size_t parts) {
  sort_floats(values);
  std::vector<float> quantiles;
  for (size_t i = 0; i <= parts; ++i) {
    const auto place = static_cast<float>(static_cast<double>((values.size() - 1) * i) /
                                          static_cast<double>(parts));
    const size_t below = std::min(static_cast<size_t>(place), values.size() - 1);
    const float low = values[below];
    const float high = values[std::min(below + 1, values.size() - 1)];
    const float share = place - static_cast<float>(below);
    const float between =
        share < 0.5F ? low + ((high - low) * share) : high - ((high - low) * (1 - share));
    quantiles.push_back(std::isfinite(between) ? between : low);
  }
  return quantiles;
}

// Upstream cuts a large tensor into pieces, and takes the quantiles of all their quantiles.
std::vector<float> upstream_borders(const Source& source) {
  constexpr size_t kPiece = 100'000;
  const size_t count = source.layout.count;
  std::vector<float> pool;
  if (count <= kPiece) {
    pool = source.sample(count);
  } else {
    const size_t length = kPiece + divide_up(count % kPiece, count / kPiece);
    pool.resize(257 * divide_up(count, length));
    source.for_each_chunk(length, [&](Source::Cursor& cursor, size_t first, size_t end) {
      std::vector<float> piece(end - first);
      for (size_t done = 0; done < piece.size(); done += kBlock) {
        const size_t size = std::min(kBlock, piece.size() - done);
        std::copy_n(cursor.differences(first + done, size), size, &piece[done]);
      }
      std::ranges::copy(quantiles_of(std::move(piece), 256), &pool[257 * (first / length)]);
    });
  }
  const std::vector<float> quantiles = quantiles_of(std::move(pool), 256);
  return {quantiles.begin() + 1, quantiles.end() - 1};
}

std::vector<float> bounded_borders(const Source& source) {
  std::vector<float> borders(130);
  spread_evenly(source.summary(bounds_of), borders);
  const std::vector<float> quantiles = quantiles_of(source.sample(1 << 15), 128);
  borders.pop_back();
  borders.erase(borders.begin());
  borders.insert(borders.end(), quantiles.begin() + 1, quantiles.end() - 1);
  return borders;
}

class Quantile8 final : public ByteCodec {
 public:
  size_t side_size(const Layout& /*layout*/) const override { return sizeof(Codebook); }

  void encode(const Source& source, uint8_t* side, uint8_t* codes) const override {
    std::vector<float> borders;
    if (source.layout.count > 0) {
      borders = source.layout.is_upstream() ? upstream_borders(source) : bounded_borders(source);
    }
    std::ranges::sort(borders);
    const Buckets buckets(borders, source.layout.count);
    const auto code = [&](const float* values, size_t count, uint8_t* out) {
      buckets.sort(values, count, out);
    };
    store(code_with_centroids(source, codes, code), side);
  }

  ValueReader open(const Layout& /*layout*/, const uint8_t* side,
                   const uint8_t* codes) const override {
    return codebook_reader(load<Codebook>(side), codes);
  }
};

}  // namespace

const ValueCodec& quantile8_codec() {
  static constexpr Quantile8 kCodec;
  return kCodec;
}

}  // namespace shoestring
