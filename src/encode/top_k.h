// Finding the largest differences.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "codecs/named/source.h"

namespace shoestring {

// For each source, the positions of its part of the `count` largest magnitudes in all of them.
// Zeros are never among them, and of equal ones the first are.
std::vector<Positions> find_largest(std::span<const Source> sources, size_t count);

}  // namespace shoestring
