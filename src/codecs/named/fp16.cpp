// "fp16": float16. The scaled variant first moves the values into its range, by a power of two.
#include <cmath>

#include "codecs/named/halves.h"
#include "kernels/difference.h"

namespace shoestring {
namespace {

constexpr double kLargest = 65504;
constexpr double kSmallestNormal = 0x1p-14;
constexpr int kMaxExponent = 126;

class Fp16 final : public HalfCodec {
 public:
  size_t side_size(const Layout& layout) const override {
    return layout.variant == Variant::kScaled ? 1 : 0;
  }

  bool has(Variant /*variant*/) const override { return true; }
  Variant adapt(Variant wanted, double peak) const override {
    const bool fits = peak <= kLargest && (peak >= kSmallestNormal || peak == 0);
    return wanted == Variant::kUsual && !fits ? Variant::kScaled : wanted;
  }

  void encode(const Source& source, uint8_t* side, uint8_t* codes) const override {
    int exponent = 0;
    if (source.layout.variant == Variant::kScaled) {
      if (source.peak > 0) exponent = std::max(std::ilogb(source.peak) - 14, -kMaxExponent);
      store(static_cast<int8_t>(exponent), side);
    }
    source.for_each_block([&](const float* values, size_t first, size_t count) {
      if (exponent == 0 && source.peak <= kLargest) {
        narrow(DType::kFloat16, values, count, codes + (2 * first));
      } else {
        write_scaled_halves(DType::kFloat16, values, std::ldexp(1.0F, -exponent), count,
                            codes + (2 * first));
      }
    });
  }

  ValueReader open(const Layout& layout, const uint8_t* side, const uint8_t* codes) const override {
    const float unit =
        layout.variant == Variant::kScaled ? std::ldexp(1.0F, load<int8_t>(side)) : 1;
    return [codes, unit](size_t first, size_t count, void* out) {
      auto* values = static_cast<float*>(out);
      widen(DType::kFloat16, codes + (2 * first), count, values);
      if (unit == 1) return;
      for (size_t i = 0; i < count; ++i) values[i] = saturate(values[i] * unit);
    };
  }
};

}  // namespace

const ValueCodec& fp16_codec() {
  static constexpr Fp16 kCodec;
  return kCodec;
}

}  // namespace shoestring
