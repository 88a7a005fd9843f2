#include <array>
#include <string>

#include "base/bytes.h"
#include "codecs/auto/auto.h"
#include "codecs/codec.h"
#include "codecs/lossless/lossless.h"
#include "codecs/named/value_codec.h"
#include "codecs/relative/relative.h"

namespace shoestring {

std::span<const CodecRow> codec_table() {
  static constexpr std::array kTable = {
      CodecRow{CodecId::kLossless, "lossless", lossless_codec, nullptr, false},
      CodecRow{CodecId::kAuto, "auto", auto_codec, nullptr, true},
      CodecRow{CodecId::kRelative, "relative", relative_codec, nullptr, true},
      CodecRow{CodecId::kLowRank, "lowrank", auto_codec, nullptr, true, true},
      CodecRow{CodecId::kSparse, "sparse", nullptr, raw_codec, false},
      CodecRow{CodecId::kRaw, "raw", nullptr, raw_codec, false},
      CodecRow{CodecId::kFp16, "fp16", nullptr, fp16_codec, true},
      CodecRow{CodecId::kBf16, "bf16", nullptr, bf16_codec, true},
      CodecRow{CodecId::kMeanStd16, "meanstd16", nullptr, meanstd16_codec, true},
      CodecRow{CodecId::kUniform8, "uniform8", nullptr, uniform8_codec, true},
      CodecRow{CodecId::kQuantile8, "quantile8", nullptr, quantile8_codec, true},
      CodecRow{CodecId::kBlockwise8, "blockwise8", nullptr, blockwise8_codec, true},
      CodecRow{CodecId::kSignSplit8, "signsplit8", nullptr, signsplit8_codec, true},
      CodecRow{CodecId::kExp8, "exp8", nullptr, exp8_codec, true},
  };
  return kTable;
}

const CodecRow& find_codec(uint64_t id) {
  for (const CodecRow& row : codec_table()) {
    if (static_cast<uint64_t>(row.id) == id) return row;
  }
  throw_newer("codec number " + std::to_string(id));
}

}  // namespace shoestring
