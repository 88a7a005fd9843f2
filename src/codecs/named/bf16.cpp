// "bf16": bfloat16.
#include "codecs/named/halves.h"

namespace shoestring {
namespace {

class Bf16 final : public HalfCodec {
 public:
  size_t side_size(const Layout& /*layout*/) const override { return 0; }
  bool has(Variant variant) const override { return variant == Variant::kUsual; }

  void encode(const Source& source, uint8_t* /*side*/, uint8_t* codes) const override {
    const bool fits = source.peak <= traits(DType::kBFloat16).format.max;
    source.for_each_block([&](const float* values, size_t first, size_t count) {
      if (fits) {
        narrow(DType::kBFloat16, values, count, codes + (2 * first));
      } else {
        write_scaled_halves(DType::kBFloat16, values, 1, count, codes + (2 * first));
      }
    });
  }

  ValueReader open(const Layout& /*layout*/, const uint8_t* /*side*/,
                   const uint8_t* codes) const override {
    return [codes](size_t first, size_t count, void* out) {
      widen(DType::kBFloat16, codes + (2 * first), count, static_cast<float*>(out));
    };
  }
};

}  // namespace

const ValueCodec& bf16_codec() {
  static constexpr Bf16 kCodec;
  return kCodec;
}

}  // namespace shoestring
