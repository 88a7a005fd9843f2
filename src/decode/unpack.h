// Decoding whole tensors.
#pragma once

#include <cstddef>

#include "decode/decoder.h"

namespace shoestring {

// The tensor that starts at this entry, with its rim if it has one.
Tensor decode_tensor(const Decoder& decoder, size_t entry);

}  // namespace shoestring
