// Include nothing else here: the linker could pick this file's copy of an inline function for all.
#include "base/hash_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shoestring::avx2 {

uint64_t hash(const void* data, size_t nbytes) { return XXH3_64bits(data, nbytes); }

void add_to_hash(void* state, const void* data, size_t nbytes) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state), data, nbytes);
}

}  // namespace shoestring::avx2
