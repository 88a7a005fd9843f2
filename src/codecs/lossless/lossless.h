// The "lossless" codec: bit-exact for every dtype. It ignores the tolerance.
#pragma once

#include <optional>

#include "codecs/codec.h"

namespace shoestring {

const Codec& lossless_codec();

// A size that the coded tile is unlikely to go under, judged from a small sample of it.
double lossless_floor(const Update& update, const Tile& tile);

// Whether its values take fewer bits on their own than as distances from the base, judged from a
// larger sample. There is no answer if many are as the base, which the sample passes over.
std::optional<bool> are_smaller_alone(const Update& update, const Tile& tile);

}  // namespace shoestring
