// The "lowrank" codec. Its context is two factors, and its tiles are the auto codec's, counted from
// the base plus the product of those.
#pragma once

#include <memory>
#include <utility>

#include "codecs/codec.h"
#include "codecs/lowrank/product.h"

namespace shoestring {

class LowRankDecoder final : public TileDecoder {
 public:
  explicit LowRankDecoder(std::shared_ptr<const Product> product) : product_(std::move(product)) {}

  void decode(ByteSpan bytes, const Reference& reference, const Tile& tile,
              Sink& sink) const override;
  bool holds_only_differences(ByteSpan bytes) const override;
  const TileDecoder* without_prediction() const override;

 private:
  std::shared_ptr<const Product> product_;
};

// For its row in the table.
std::shared_ptr<const TileDecoder> open_lowrank(const CodecRow& row, const Context& context);
DecodingWork count_lowrank_work(const Context& context);

}  // namespace shoestring
