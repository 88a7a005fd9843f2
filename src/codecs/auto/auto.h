// The "auto" codec: one quantization step, entropy coded. The tolerance is that step.
#pragma once

#include "codecs/codec.h"

namespace shoestring {

// Steps outside these bounds are moved inside.
inline constexpr int kMaxStepExponent = 1020;

// A difference of d steps has the level floor(d + kRounding). Falling short of 0.5 widens the zero
// bin, which saves more bits than it adds error.
inline constexpr double kRounding = 0.38;

const Codec& auto_codec();

// Whether a valid tile sends some values as they are, rather than as differences.
bool has_verbatim_values(ByteSpan tile);

}  // namespace shoestring
