// xxHash picks its instructions when it is compiled, so on x86-64 it is compiled once more for
// AVX2.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoestring::avx2 {

uint64_t hash(const void* data, size_t nbytes);
void add_to_hash(void* state, const void* data, size_t nbytes);

}  // namespace shoestring::avx2
