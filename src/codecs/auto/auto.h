// The "auto" codec: one quantization step, entropy coded. The tolerance is that step.
#pragma once

#include "codecs/auto/prediction.h"
#include "codecs/auto/scale.h"
#include "codecs/codec.h"

namespace shoestring {

const Codec& auto_codec();

// Ways for a search to reach sizes that no step gives.
struct AutoOptions {
  size_t verbatim_count = 0;       // any change among the first so many values is sent exactly
  bool avoids_dense_form = false;  // which is faster, but does not predict signs
};

// The codec's two halves, for levels that count from the base plus a prediction or nullptr.
Bytes encode_auto(const Update& update, const Prediction* prediction, const Tile& tile, double step,
                  AutoOptions options = {});
void decode_auto(ByteSpan bytes, const Reference& reference, const Prediction* prediction,
                 const Tile& tile, Sink& sink);

}  // namespace shoestring
