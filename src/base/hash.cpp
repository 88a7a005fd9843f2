#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shoestring {

uint64_t hash(ByteSpan data) { return XXH3_64bits(data.data(), data.size()); }

}  // namespace shoestring
