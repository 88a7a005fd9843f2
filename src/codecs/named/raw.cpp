// "raw": the values themselves, of any dtype.
#include <cstring>

#include "base/dtype.h"
#include "codecs/named/value_codec.h"

namespace shoestring {
namespace {

class Raw final : public ValueCodec {
 public:
  size_t code_size(DType dtype) const override { return size_of(dtype); }
  bool has(Variant variant) const override { return variant == Variant::kUsual; }
  size_t side_size(const Layout& /*layout*/) const override { return 0; }

  void encode(const Source& source, uint8_t* /*side*/, uint8_t* codes) const override {
    const size_t size = size_of(source.layout.dtype);
    source.for_each_chunk(Source::kChunk, [&](Source::Cursor& cursor, size_t first, size_t end) {
      for (; first < end; first += kBlock) {
        const size_t count = std::min(kBlock, end - first);
        std::memcpy(codes + (first * size), cursor.values(first, count), count * size);
      }
    });
  }

  ValueReader open(const Layout& layout, const uint8_t* /*side*/,
                   const uint8_t* codes) const override {
    return [codes, size = size_of(layout.dtype)](size_t first, size_t count, void* out) {
      std::memcpy(out, codes + (first * size), count * size);
    };
  }
};

}  // namespace

const ValueCodec& raw_codec() {
  static constexpr Raw kCodec;
  return kCodec;
}

}  // namespace shoestring
