// Decoding the entries of any named codec, tile by tile.
#pragma once

#include <memory>

#include "codecs/codec.h"

namespace shoestring {

// For the rows that have a `value_codec`. The context's bytes are its side information and codes.
std::shared_ptr<const TileDecoder> open_named(const CodecRow& row, const Context& context);

}  // namespace shoestring
