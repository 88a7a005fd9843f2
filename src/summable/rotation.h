// A random rotation, after which all values of a vector are about Gaussian and of one size.
#pragma once

#include <cstdint>
#include <span>

namespace shoestring {

void rotate(std::span<float> values, uint64_t seed);
void unrotate(std::span<float> values, uint64_t seed);

}  // namespace shoestring
