#include "codecs/named/blockwise8.h"

#include <algorithm>

#include "base/constant.h"
#include "base/parallel.h"

namespace shoestring {
namespace {

// Each of seven decades has twice the entries of the one below.
constexpr std::array kDecades = {1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0};

Codebook make_codebook() {
  const DefaultFloatMode mode;
  Codebook entries{};
  size_t away = 1;
  for (const double decade : kDecades) {
    const size_t count = away;
    for (size_t j = 0; j < count; ++j, ++away) {
      const double share =
          0.1 + (0.9 * (static_cast<double>(j) + 0.5) / static_cast<double>(count));
      entries[127 + away] = static_cast<float>(decade * share);
      entries[127 - away] = -entries[127 + away];
    }
  }
  entries.front() = -1;
  entries.back() = 1;
  return entries;
}

Stretches nearest_entries() {
  const DefaultFloatMode mode;
  const auto border = [](size_t below) {
    return (dynamic_codebook()[below] + dynamic_codebook()[below + 1]) / 2;
  };
  Stretches made{{}, border(0), border(254)};
  for (size_t i = 0; i < kDecades.size(); ++i) {
    const auto first = static_cast<float>(1 << i);
    made.stretches[i] = {border(126 + (size_t{1} << i)), first - 0.5F,
                         static_cast<float>(first / 0.9 / kDecades[i]), first * 8 / 9};
  }
  return made;
}

float encode_block(Source::Cursor& cursor, size_t first, size_t end, uint8_t* codes) {
  float peak = 0;
  for (size_t i = first; i < end; i += kBlock) {
    const size_t count = std::min(kBlock, end - i);
    const Bounds bounds = bounds_of(cursor.differences(i, count), count);
    peak = std::max({peak, -bounds.low, bounds.high});
  }
  const float divisor = peak > 0 ? peak : 1;
  for (size_t i = first; i < end; i += kBlock) {
    const size_t count = std::min(kBlock, end - i);
    climb(cursor.differences(i, count), count, divisor, Constant<nearest_entries>::get(),
          codes + i);
  }
  return peak;
}

class Blockwise8 final : public ByteCodec {
 public:
  size_t side_size(const Layout& layout) const override {
    return sizeof(float) * divide_up(layout.count, kBlockwiseLength);
  }

  void encode(const Source& source, uint8_t* side, uint8_t* codes) const override {
    source.for_each_chunk(Source::kChunk, [&](Source::Cursor& cursor, size_t first, size_t end) {
      for (; first < end; first += kBlockwiseLength) {
        const float peak =
            encode_block(cursor, first, std::min(first + kBlockwiseLength, end), codes);
        store(peak, side, first / kBlockwiseLength);
      }
    });
  }

  ValueReader open(const Layout& /*layout*/, const uint8_t* side,
                   const uint8_t* codes) const override {
    return blockwise_reader(dynamic_codebook(), side, codes);
  }
};

}  // namespace

const Codebook& dynamic_codebook() { return Constant<make_codebook>::get(); }

ValueReader blockwise_reader(const Codebook& codebook, const uint8_t* maxima,
                             const uint8_t* codes) {
  return [codebook, maxima, codes](size_t first, size_t count, void* out) {
    for (size_t done = 0, block = first / kBlockwiseLength; done < count; ++block) {
      const size_t end = std::min(((block + 1) * kBlockwiseLength) - first, count);
      Codebook scaled;
      const auto peak = load<float>(maxima, block);
      for (size_t i = 0; i < scaled.size(); ++i) scaled[i] = codebook[i] * peak;
      look_up(codes + first + done, end - done, scaled, static_cast<float*>(out) + done);
      done = end;
    }
  };
}

const ValueCodec& blockwise8_codec() {
  static constexpr Blockwise8 kCodec;
  return kCodec;
}

}  // namespace shoestring
