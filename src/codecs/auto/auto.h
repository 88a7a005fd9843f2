// The "auto" codec: one quantization step, entropy coded. The tolerance is that step.
#pragma once

#include "codecs/codec.h"

namespace shoestring {

// Steps outside these bounds are moved inside.
inline constexpr int kMaxStepExponent = 1020;

const Codec& auto_codec();

// As the codec's `encode`, but any change among the first `verbatim_count` values is sent exactly.
Bytes encode_auto(const Update& update, const Tile& tile, double step, size_t verbatim_count);

// Whether a valid tile sends some values as they are, rather than as differences.
bool has_verbatim_values(ByteSpan tile);

}  // namespace shoestring
