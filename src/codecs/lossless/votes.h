// Coding the few values of a large tile that one step of training has moved. Nearly all have moved
// by one unit in the last place, and those of one column often the same way.
#pragma once

#include "codecs/lossless/differences.h"

namespace shoestring {

// The places are listed, and their values have at most two bytes.
void write_voted(RangeEncoder& out, const Reference& reference, const Places& places, int shift);
Producer read_voted(RangeDecoder& stream, const Reference& reference, const Places& places);

}  // namespace shoestring
