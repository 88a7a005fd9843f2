// "signsplit8": CE-FedAvg's uniform quantizer. Each sign has even levels between its own bounds,
// which suits what top-k leaves. The side information is which rule is used, and the bounds.
//
// The usual rule rounds to nearest, and gives one code to zero. Upstream's rounds down and has
// none, so it gives way to the usual one for values with a zero, or with a range that float32
// cannot scale.
#include <algorithm>
#include <cmath>

#include "codecs/named/codebook.h"

namespace shoestring {
namespace {

constexpr uint8_t kZero = 127;
constexpr uint8_t kFirstPositive = 128;

struct Signs {
  Bounds negative;
  Bounds positive;
  bool has_zero = false;

  void merge(const Signs& other) {
    negative.merge(other.negative);
    positive.merge(other.positive);
    has_zero = has_zero || other.has_zero;
  }
};

Signs measure(const Source& source) {
  Signs signs = source.summary([&](const float* values, size_t count) {
    const Bounds flipped = bounds_above(values, count, -1, 0);
    return Signs{{-flipped.high, -flipped.low},
                 bounds_above(values, count, 1, 0),
                 source.layout.is_upstream() && std::count(values, values + count, 0.0F) > 0};
  });
  for (Bounds* bounds : {&signs.negative, &signs.positive}) {
    if (bounds->empty()) *bounds = {0, 0};
  }
  return signs;
}

bool can_scale(Bounds bounds) {
  const float range = bounds.high - bounds.low;
  return (range == 0 || range > 0x1p-90F) && std::max(-bounds.low, bounds.high) < 0x1p90F;
}

Ladder<double> nearest(Bounds bounds, double first, double last) {
  const double range = static_cast<double>(bounds.high) - bounds.low;
  return {bounds.low, range > 0 ? (last - first) / range : 0, first + 0.5, first, last};
}

// In upstream's float32, but for the greatest value, which always takes the last code.
void round_down(const float* values, size_t count, const Signs& signs, uint8_t* codes) {
  for (size_t i = 0; i < count; ++i) {
    const bool negative = values[i] < 0;
    const auto [low, high] = negative ? signs.negative : signs.positive;
    const float top = negative && low == high ? 0 : 127;
    const float level =
        values[i] == high ? top : std::min(127 / (high - low) * (values[i] - low), top);
    codes[i] = static_cast<uint8_t>(static_cast<int>(level) + (negative ? 0 : kFirstPositive));
  }
}

class SignSplit8 final : public ByteCodec {
 public:
  size_t side_size(const Layout& /*layout*/) const override { return 1 + (2 * sizeof(Bounds)); }

  void encode(const Source& source, uint8_t* side, uint8_t* codes) const override {
    const Signs signs = measure(source);
    const bool rounds_down = source.layout.is_upstream() && !signs.has_zero &&
                             can_scale(signs.negative) && can_scale(signs.positive);
    side[0] = rounds_down ? 1 : 0;
    store(std::array{signs.negative, signs.positive}, side + 1);
    const Ladders<double> ladders{nearest(signs.negative, 0, kZero - 1),
                                  nearest(signs.positive, kFirstPositive, 255), kZero};
    source.for_each_block([&](const float* values, size_t first, size_t count) {
      if (rounds_down) {
        round_down(values, count, signs, codes + first);
      } else {
        climb_any(values, count, ladders, codes + first);
      }
    });
  }

  ValueReader open(const Layout& /*layout*/, const uint8_t* side,
                   const uint8_t* codes) const override {
    if (side[0] > 1) throw_newer("a further rule of signsplit8");
    Codebook codebook{};
    for (const size_t sign : {0U, 1U}) {
      const Bounds bounds{load<float>(side + 1, 2 * sign), load<float>(side + 1, (2 * sign) + 1)};
      const std::span entries = std::span(codebook).subspan(sign * kFirstPositive, kFirstPositive);
      if (side[0] == 0) {
        spread_evenly(bounds, sign == 0 ? entries.first(kZero) : entries);
        continue;
      }
      for (size_t level = 0; level < entries.size(); ++level) {
        entries[level] =
            ((bounds.high - bounds.low) / 127 * static_cast<float>(level)) + bounds.low;
      }
    }
    return codebook_reader(codebook, codes);
  }
};

}  // namespace

const ValueCodec& signsplit8_codec() {
  static constexpr SignSplit8 kCodec;
  return kCodec;
}

}  // namespace shoestring
