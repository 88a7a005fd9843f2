// What the 8-bit codecs share.
#pragma once

#include <cstdint>
#include <span>

#include "codecs/named/value_codec.h"
#include "kernels/byte_codes.h"
#include "kernels/statistics.h"

namespace shoestring {

class ByteCodec : public ValueCodec {
 public:
  size_t code_size(DType /*dtype*/) const final { return 1; }
};

// Throws CorruptPacket if an entry is not finite.
ValueReader codebook_reader(const Codebook& codebook, const uint8_t* codes);

// Fills `entries` with even steps from one bound to the other.
void spread_evenly(Bounds bounds, std::span<float> entries);

// `climb`, in float32 where that can hold the ladders.
void climb_any(const float* values, size_t count, const Ladders<double>& ladders, uint8_t* codes);

// Has `code(differences, count, codes)` code each block, and gives the mean of the values of each
// code, or 0 if there are none.
using CodeBlock = std::function<void(const float*, size_t, uint8_t*)>;
Codebook code_with_centroids(const Source& source, uint8_t* codes, const CodeBlock& code);

}  // namespace shoestring
