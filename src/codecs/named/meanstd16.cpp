// "meanstd16": each row less its mean and over its deviation, as float16. The side information is
// the rows' means, then their deviations.
#include <cfloat>
#include <cmath>

#include "codecs/named/halves.h"
#include "kernels/statistics.h"

namespace shoestring {
namespace {

// Short rows are joined, or their statistics would outweigh them.
size_t row_length_of(const Layout& layout) {
  constexpr size_t kShortest = 64;
  return layout.is_upstream() ? layout.row_length : round_up(kShortest, layout.row_length);
}

size_t rows_of(const Layout& layout) { return divide_up(layout.count, row_length_of(layout)); }

struct RowScale {
  float mean;
  float deviation;
};

RowScale measure(Source::Cursor& cursor, size_t first, size_t end, bool is_upstream) {
  const float centre = *cursor.differences(first, 1);
  Moments moments;
  for (size_t i = first; i < end; i += kBlock) {
    const size_t count = std::min(kBlock, end - i);
    moments.merge(moments_of(cursor.differences(i, count), count, centre));
  }
  const auto length = static_cast<double>(end - first);
  const auto mean = static_cast<float>(centre + (moments.sum / length));
  const double shift = static_cast<double>(mean) - centre;
  const double variance =
      ((moments.squares - (2 * shift * moments.sum)) / length) + (shift * shift);
  const auto deviation = static_cast<float>(std::sqrt(std::clamp<double>(variance, 0, 0x1p254)));
  // Upstream's floor is kept short of where it would flush a row of tiny values.
  const bool has_floor = is_upstream && (deviation == 0 || deviation > 0x1p-33F);
  return {mean, std::max(deviation, has_floor ? 0x1p-23F : FLT_TRUE_MIN)};
}

void write_row(const float* values, size_t count, RowScale row, size_t length, uint8_t* codes) {
  alignas(64) std::array<float, kBlock> scores;
  if (row.deviation > 0x1p-90F && row.deviation < 0x1p90F) {
    const float scale = 1 / row.deviation;
    for (size_t i = 0; i < count; ++i) scores[i] = (values[i] - row.mean) * scale;
  } else {
    for (size_t i = 0; i < count; ++i) {
      scores[i] = static_cast<float>((static_cast<double>(values[i]) - row.mean) / row.deviation);
    }
  }
  // No score exceeds the root of its row's length.
  if (length < size_t{1} << 30) {
    narrow(DType::kFloat16, scores.data(), count, codes);
  } else {
    write_scaled_halves(DType::kFloat16, scores.data(), 1, count, codes);
  }
}

void restore(float* values, size_t count, RowScale row) {
  if (row.deviation < 0x1p90F) {
    for (size_t i = 0; i < count; ++i) values[i] = (values[i] * row.deviation) + row.mean;
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const double value = (static_cast<double>(values[i]) * row.deviation) + row.mean;
    values[i] = static_cast<float>(std::clamp<double>(value, -FLT_MAX, FLT_MAX));
  }
}

class MeanStd16 final : public HalfCodec {
 public:
  size_t side_size(const Layout& layout) const override {
    return 2 * sizeof(float) * rows_of(layout);
  }

  void encode(const Source& source, uint8_t* side, uint8_t* codes) const override {
    const size_t length = row_length_of(source.layout);
    const size_t rows = rows_of(source.layout);
    const auto encode_rows = [&](Source::Cursor& cursor, size_t first, size_t chunk_end) {
      for (; first < chunk_end; first += length) {
        const size_t end = std::min(first + length, chunk_end);
        const RowScale row = measure(cursor, first, end, source.layout.is_upstream());
        store(row.mean, side, first / length);
        store(row.deviation, side, rows + (first / length));
        for (size_t i = first; i < end; i += kBlock) {
          const size_t count = std::min(kBlock, end - i);
          write_row(cursor.differences(i, count), count, row, length, codes + (2 * i));
        }
      }
    };
    source.for_each_chunk(round_up(Source::kChunk, length), encode_rows);
  }

  ValueReader open(const Layout& layout, const uint8_t* side, const uint8_t* codes) const override {
    return [side, codes, length = row_length_of(layout), rows = rows_of(layout)](
               size_t first, size_t count, void* out) {
      auto* values = static_cast<float*>(out);
      widen(DType::kFloat16, codes + (2 * first), count, values);
      for (size_t done = 0, row = first / length; done < count; ++row) {
        const size_t end = std::min(((row + 1) * length) - first, count);
        restore(values + done, end - done, {load<float>(side, row), load<float>(side, rows + row)});
        done = end;
      }
    };
  }
};

}  // namespace

const ValueCodec& meanstd16_codec() {
  static constexpr MeanStd16 kCodec;
  return kCodec;
}

}  // namespace shoestring
