// "uniform8": 256 even levels from the least value to the greatest, which are the side information.
// Upstream's span three deviations either side of the mean instead, and come with a codebook.
#include <cmath>

#include "codecs/arithmetic.h"
#include "codecs/named/codebook.h"
#include "kernels/statistics.h"

namespace shoestring {
namespace {

// Rounds to the nearest level, of which `origin` has the code `middle`.
Ladders<double> even_levels(double origin, double step, double middle) {
  const Ladder<double> ladder{origin, step > 0 ? 1 / step : 0, middle + 0.5, 0, 255};
  return {ladder, ladder, ladder.code_of(0)};
}

float rounded_to(DType dtype, double value) {
  const double max = traits(dtype).format.max;
  auto real = static_cast<float>(std::clamp(value, -max, max));
  if (size_of(dtype) < sizeof(float)) {
    uint16_t word = 0;
    narrow(dtype, &real, 1, &word);
    widen(dtype, &word, 1, &real);
  }
  return real;
}

Ladders<double> around_the_mean(const Source& source) {
  const auto count = static_cast<double>(source.layout.count);
  const float centre = count > 0 ? *Source::Cursor(source).differences(0, 1) : 0;
  const Moments moments = source.summary(
      [&](const float* values, size_t size) { return moments_of(values, size, centre); });
  const float mean = rounded_to(source.layout.dtype, centre + (moments.sum / std::max(count, 1.0)));
  const double shift = static_cast<double>(mean) - centre;
  const double squares = moments.squares - (2 * shift * moments.sum) + (count * shift * shift);
  return even_levels(mean, 6 * std::sqrt(std::max(squares, 0.0) / std::max(count - 1, 1.0)) / 256,
                     128);
}

class Uniform8 final : public ByteCodec {
 public:
  size_t side_size(const Layout& layout) const override {
    return layout.is_upstream() ? sizeof(Codebook) : sizeof(Bounds);
  }

  void encode(const Source& source, uint8_t* side, uint8_t* codes) const override {
    if (source.layout.is_upstream()) {
      const Ladders<double> ladders = around_the_mean(source);
      const auto code = [&](const float* values, size_t count, uint8_t* out) {
        climb_any(values, count, ladders, out);
      };
      store(code_with_centroids(source, codes, code), side);
      return;
    }
    const Bounds bounds = source.layout.count == 0 ? Bounds{0, 0} : source.summary(bounds_of);
    store(bounds, side);
    const Ladders<double> ladders =
        even_levels(bounds.low, (static_cast<double>(bounds.high) - bounds.low) / 255, 0);
    source.for_each_block([&](const float* values, size_t first, size_t count) {
      climb_any(values, count, ladders, codes + first);
    });
  }

  ValueReader open(const Layout& layout, const uint8_t* side, const uint8_t* codes) const override {
    if (layout.is_upstream()) return codebook_reader(load<Codebook>(side), codes);
    Codebook codebook;
    spread_evenly({load<float>(side, 0), load<float>(side, 1)}, codebook);
    return codebook_reader(codebook, codes);
  }
};

}  // namespace

const ValueCodec& uniform8_codec() {
  static constexpr Uniform8 kCodec;
  return kCodec;
}

}  // namespace shoestring
