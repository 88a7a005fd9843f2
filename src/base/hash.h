// XXH3-64, the hash behind checksums and fingerprints.
#pragma once

#include <cstdint>

#include "shoestring/tensor.h"

namespace shoestring {

uint64_t hash(ByteSpan data);

}  // namespace shoestring
