#include <array>
#include <string>

#include "base/bytes.h"
#include "codecs/auto/auto.h"
#include "codecs/codec.h"
#include "codecs/lossless.h"
#include "codecs/relative.h"

namespace shoestring {

std::span<const CodecRow> codec_table() {
  static constexpr std::array kTable = {
      CodecRow{CodecId::kLossless, "lossless", lossless_codec, false},
      CodecRow{CodecId::kAuto, "auto", auto_codec, true},
      CodecRow{CodecId::kRelative, "relative", relative_codec, true},
      CodecRow{CodecId::kLowRank, "lowrank", auto_codec, true, true},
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
