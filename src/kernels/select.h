// Finding the few values that matter among many.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoestring {

// Writes the positions of the bytes above `floor` in ascending order, and returns their number.
size_t find_above(const uint8_t* bytes, size_t count, uint8_t floor, uint32_t* positions);

// The same for the values whose magnitude is at least `threshold`.
size_t find_at_least(const float* values, size_t count, float threshold, uint32_t* positions);

namespace scalar {
size_t find_at_least(const float* values, size_t count, float threshold, uint32_t* positions);
size_t find_above(const uint8_t* bytes, size_t count, uint8_t floor, uint32_t* positions);
}  // namespace scalar

}  // namespace shoestring
