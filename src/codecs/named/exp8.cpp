// "exp8": CE-FedAvg's exponential quantizer, for Adam's moments. Magnitudes fall by one ratio from
// level 1 to level 127. The side information is the first magnitude and that ratio.
//
// The usual rule spans the magnitudes and rounds to nearest. Upstream's falls from 1 and rounds up,
// so it gives way to the usual one for magnitudes that are too large for it, or denormal.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "codecs/named/codebook.h"
#include "kernels/buckets.h"

namespace shoestring {
namespace {

constexpr size_t kLevels = 127;
constexpr uint8_t kPositive = 128;
// Anything this far under the largest magnitude is sent as zero, so that levels are within 19%.
constexpr float kDynamicRange = 0x1p-32F;

struct Scale {
  double first;
  double ratio;

  // By level, from 1.
  std::array<double, kLevels + 1> magnitudes() const {
    std::array<double, kLevels + 1> all{0, first};
    for (size_t level = 2; level <= kLevels; ++level) all[level] = all[level - 1] / ratio;
    return all;
  }
};

Bounds magnitudes_above(const Source& source, float floor) {
  return source.summary([floor](const float* values, size_t count) {
    Bounds bounds = bounds_above(values, count, 1, floor);
    bounds.merge(bounds_above(values, count, -1, floor));
    return bounds;
  });
}

// A scale, and the ascending borders between the magnitudes of zero and of levels 127 to 1.
struct Rule {
  Scale scale{0, 1};
  std::array<float, kLevels> borders{};
};

Rule rounding_up(Bounds bounds) {
  const double base = std::pow(bounds.low, -1.0F / kLevels);
  Rule rule{{1 / base, base}};
  const auto magnitudes = rule.scale.magnitudes();
  for (size_t i = 1; i < kLevels; ++i)
    rule.borders[i] = static_cast<float>(magnitudes[kLevels + 1 - i]);
  rule.borders[1] = std::max(rule.borders[1], bounds.low);
  return rule;
}

Rule rounding_to_nearest(const Source& source, Bounds bounds) {
  const float floor = bounds.high * kDynamicRange;
  if (bounds.low <= floor) bounds = magnitudes_above(source, floor);
  const double span = static_cast<double>(bounds.high) / bounds.low;
  Rule rule{{bounds.high, std::pow(span, 1.0 / (kLevels - 1))}, {floor}};
  const auto magnitudes = rule.scale.magnitudes();
  for (size_t i = 1; i < kLevels; ++i) {
    rule.borders[i] = static_cast<float>(magnitudes[kLevels + 1 - i] * std::sqrt(rule.scale.ratio));
  }
  return rule;
}

Rule rule_for(const Source& source) {
  const Bounds bounds = magnitudes_above(source, 0);
  if (bounds.empty()) return {};
  if (source.layout.is_upstream() && bounds.low >= FLT_MIN && bounds.high < 1) {
    const Rule rule = rounding_up(bounds);
    if (bounds.high <= rule.scale.first) return rule;
  }
  return rounding_to_nearest(source, bounds);
}

class Exp8 final : public ByteCodec {
 public:
  size_t side_size(const Layout& /*layout*/) const override { return sizeof(Scale); }

  void encode(const Source& source, uint8_t* side, uint8_t* codes) const override {
    Rule rule = rule_for(source);
    store(rule.scale, side);
    std::ranges::sort(rule.borders);
    const Buckets buckets(rule.borders, source.layout.count);
    source.for_each_block([&](const float* values, size_t first, size_t count) {
      std::array<float, kBlock> magnitudes{};
      std::array<uint8_t, kBlock> ranks;
      for (size_t i = 0; i < count; ++i) magnitudes[i] = std::abs(values[i]);
      buckets.sort(magnitudes.data(), count, ranks.data());
      for (size_t i = 0; i < count; ++i) {
        const auto code =
            static_cast<uint8_t>((values[i] < 0 ? 0 : kPositive) + kLevels + 1 - ranks[i]);
        ranks[i] = ranks[i] == 0 ? 0 : code;
      }
      std::copy_n(ranks.begin(), count, codes + first);
    });
  }

  ValueReader open(const Layout& /*layout*/, const uint8_t* side,
                   const uint8_t* codes) const override {
    const auto magnitudes = load<Scale>(side).magnitudes();
    Codebook codebook{};
    for (size_t level = 1; level <= kLevels; ++level) {
      codebook[kPositive + level] = static_cast<float>(magnitudes[level]);
      codebook[level] = -codebook[kPositive + level];
    }
    return codebook_reader(codebook, codes);
  }
};

}  // namespace

const ValueCodec& exp8_codec() {
  static constexpr Exp8 kCodec;
  return kCodec;
}

}  // namespace shoestring
