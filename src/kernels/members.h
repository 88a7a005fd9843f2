// Sorting floats into bands by their exponents, and counting the members of one band.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shoestring/tensor.h"

namespace shoestring {

// Writes each value's exponent less `lowest`, clamped to the range from 0 to `last`. The exponent
// of a float64 is first brought into float32's range.
void take_bands(DType dtype, const void* values, size_t count, uint8_t lowest, uint8_t last,
                uint8_t* bands);

// A long sequence of bands is gone through a chunk at a time, while that is in the fastest cache.
struct BandChunk {
  static constexpr size_t kGroup = 64;
  static constexpr size_t kMost = 256 * kGroup;

  std::span<const uint8_t> bands;  // padded to whole groups, with a band that is never sought
  uint32_t first;                  // its place in the sequence
  uint32_t end;                    // the place after it, without the padding
};

// A member's rank is the number of members of its band before it.
struct Members {
  uint8_t band;
  std::span<uint32_t> pending;  // some of them, ascending strictly
  uint32_t seen = 0;            // of all, in the chunks so far
};

// Turns the pending places in this chunk into ranks, and drops them from `pending`.
void rank_members(const BandChunk& chunk, Members& members);

// The same from ranks to places.
void place_members(const BandChunk& chunk, Members& members);

namespace scalar {
void rank_members(const BandChunk& chunk, Members& members);
void place_members(const BandChunk& chunk, Members& members);
}  // namespace scalar

}  // namespace shoestring
