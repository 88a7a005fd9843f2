#include "codecs/table/table.h"

#include <algorithm>
#include <array>
#include <string>

#include "base/bytes.h"
#include "codecs/auto/auto.h"
#include "codecs/lossless/lossless.h"
#include "codecs/lowrank/lowrank.h"
#include "codecs/named/decoder.h"
#include "codecs/relative/relative.h"

namespace shoestring {

// Each is defined in the file of its name in codecs/named.
const ValueCodec& raw_codec();
const ValueCodec& fp16_codec();
const ValueCodec& bf16_codec();
const ValueCodec& meanstd16_codec();
const ValueCodec& uniform8_codec();
const ValueCodec& quantile8_codec();
const ValueCodec& blockwise8_codec();
const ValueCodec& signsplit8_codec();
const ValueCodec& exp8_codec();

namespace {

// A codec with no context is its own decoder, and nothing needs to own it.
std::shared_ptr<const TileDecoder> open_tiles(const CodecRow& row, const Context& /*context*/) {
  return {std::shared_ptr<void>(), &row.tile_codec()};
}

constexpr CodecRow named(uint8_t id, std::string_view name, const ValueCodec& (*codec)()) {
  return {CodecId{id}, name, Framing::kSelectionAndContext, open_named, nullptr, nullptr, codec};
}

// clang-format off
constexpr std::array kTable = {
    CodecRow{.id = CodecId::kLossless, .name = "lossless", .framing = Framing::kTiles,
             .open = open_tiles, .tile_codec = lossless_codec, .is_lossy = false},
    CodecRow{.id = CodecId::kAuto, .name = "auto", .framing = Framing::kTiles,
             .open = open_tiles, .tile_codec = auto_codec, .has_step = true},
    CodecRow{.id = CodecId::kRelative, .name = "relative", .framing = Framing::kTiles,
             .open = open_tiles, .tile_codec = relative_codec},
    CodecRow{.id = CodecId::kLowRank, .name = "lowrank", .framing = Framing::kContextAndTiles,
             .open = open_lowrank, .count_work = count_lowrank_work, .tile_codec = auto_codec,
             .has_step = true},
    CodecRow{.id = CodecId::kSparse, .name = "sparse", .framing = Framing::kSelectionAndContext,
             .open = open_named, .value_codec = raw_codec, .is_lossy = false, .is_sparse = true},
    CodecRow{.id = CodecId::kRaw, .name = "raw", .framing = Framing::kSelectionAndContext,
             .open = open_named, .value_codec = raw_codec, .is_lossy = false},
    named(7, "fp16", fp16_codec),
    named(8, "bf16", bf16_codec),
    named(9, "meanstd16", meanstd16_codec),
    named(10, "uniform8", uniform8_codec),
    named(11, "quantile8", quantile8_codec),
    named(12, "blockwise8", blockwise8_codec),
    named(13, "signsplit8", signsplit8_codec),
    named(14, "exp8", exp8_codec),
};
// clang-format on

}  // namespace

std::span<const CodecRow> codec_table() { return kTable; }

const CodecRow& find_codec(uint64_t id) {
  for (const CodecRow& row : kTable) {
    if (static_cast<uint64_t>(row.id) == id) return row;
  }
  throw_newer("codec number " + std::to_string(id));
}

const CodecRow& find_codec(std::string_view name) {
  return *std::ranges::find(kTable, name, &CodecRow::name);
}

}  // namespace shoestring
