#include "codecs/lowrank/lowrank.h"

#include "codecs/auto/auto.h"
#include "codecs/lowrank/factors.h"

namespace shoestring {

void LowRankDecoder::decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
                            Sink& sink) const {
  decode_auto(bytes, reference, product_.get(), tile, sink);
}

bool LowRankDecoder::holds_only_differences(ByteSpan bytes) const {
  return auto_codec().holds_only_differences(bytes);
}

const TileDecoder* LowRankDecoder::without_prediction() const { return &auto_codec(); }

std::shared_ptr<const TileDecoder> open_lowrank(const CodecRow& /*row*/, const Context& context) {
  const Tiling tiling(context.tensor.dtype, context.tensor.shape);
  return std::make_shared<const LowRankDecoder>(decode_factors(context.bytes, tiling));
}

DecodingWork count_lowrank_work(const Context& context) {
  constexpr double kToReadAFactorValue = 256;
  const Tiling tiling(context.tensor.dtype, context.tensor.shape);
  const auto rank = static_cast<double>(read_rank(context.bytes, tiling));
  return {rank * static_cast<double>(tiling.rows() + tiling.columns()) * kToReadAFactorValue,
          rank * static_cast<double>(tiling.values())};
}

}  // namespace shoestring
