// "blockwise8": bitsandbytes' dynamic code. Each block of values is divided by its largest
// magnitude, which is its side information, and rounded to a fixed codebook that is densest near
// zero.
#pragma once

#include <cstddef>
#include <cstdint>

#include "codecs/named/codebook.h"

namespace shoestring {

inline constexpr size_t kBlockwiseLength = 4096;

const Codebook& dynamic_codebook();

// hivemind's messages bring their own codebook.
ValueReader blockwise_reader(const Codebook& codebook, const uint8_t* maxima, const uint8_t* codes);

}  // namespace shoestring
