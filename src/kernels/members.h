// Sorting floats into bands by their exponents, and counting the members of one band.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/select.h"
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

  std::span<const uint8_t> bands;  // each below 16, and padded to whole groups
  uint32_t first;                  // its place in the sequence
  uint32_t end;                    // the place after it, without the padding
};

// A member's rank is the number of members of its band before it.
struct Members {
  uint8_t band;
  std::span<uint32_t> pending;  // some of them, ascending strictly
  uint32_t seen = 0;            // of all, in the chunks so far
};

// Turns each band's pending places in this chunk into ranks, and drops them from `pending`.
void rank_members(const BandChunk& chunk, std::span<Members> all);

// The reverse: drops the pending ranks that lie in this chunk, writes their places in ascending
// order, and returns their number. `places` needs room for kListSlack more.
size_t place_members(const BandChunk& chunk, std::span<Members> all, uint32_t* places);

namespace scalar {
void rank_members(const BandChunk& chunk, std::span<Members> all);
size_t place_members(const BandChunk& chunk, std::span<Members> all, uint32_t* places);
}  // namespace scalar

}  // namespace shoestring
