// The "lossless" codec: bit-exact for every dtype. It ignores the tolerance.
#pragma once

#include "codecs/codec.h"

namespace shoestring {

const Codec& lossless_codec();

// A size that the coded tile is unlikely to go under, judged from a small sample of it.
double lossless_floor(const Update& update, const Tile& tile);

}  // namespace shoestring
