// Coding values by their distances from the base, given the base's exponents.
#pragma once

#include <cstdint>
#include <functional>

#include "codecs/lossless/distance.h"
#include "codecs/lossless/places.h"

namespace shoestring {

// Writes a batch's values, given its base. Batches must come in order, and all of them.
using Producer = std::function<void(const Batch& batch, const void* base, void* values)>;

// What each form of distances starts with: the metric, and each place's band.
struct Preamble {
  UlpDistance metric;
  size_t band_count;
  Bytes bands;
};

Preamble write_preamble(RangeEncoder& out, const Reference& reference, const Places& places,
                        int shift, size_t most_bands);
Preamble read_preamble(RangeDecoder& in, const Reference& reference, const Places& places);

// For a few values, all of which differ from the base: an adaptive code, which needs no tables.
void write_running(RangeEncoder& out, const Update& update, const Places& places, int shift);
Producer read_running(RangeDecoder& in, const Reference& reference, const Places& places);

// For many: rANS, with a table for each band.
void write_tokens(RangeEncoder& out, const Update& update, const Places& places, int shift);
Producer read_tokens(RangeDecoder& in, const Reference& reference, const Places& places);

}  // namespace shoestring
