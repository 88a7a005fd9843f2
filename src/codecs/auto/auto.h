// The "auto" codec: one quantization step, entropy coded. The tolerance is that step.
#pragma once

#include "codecs/codec.h"

namespace shoestring {

// Steps outside these bounds are moved inside.
inline constexpr int kMaxStepExponent = 1020;

const Codec& auto_codec();

// Ways for a search to reach sizes that no step gives.
struct AutoOptions {
  size_t verbatim_count = 0;       // any change among the first so many values is sent exactly
  bool avoids_dense_form = false;  // which is faster, but does not predict signs
};

Bytes encode_auto(const Update& update, const Tile& tile, double step, AutoOptions options);

// Whether a valid tile sends some values as they are, rather than as differences.
bool has_verbatim_values(ByteSpan tile);

}  // namespace shoestring
