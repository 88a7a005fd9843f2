// Finding the few values that matter among many.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoestring {

// Writes the positions of the bytes above `floor` in ascending order, and returns their number.
size_t find_above(const uint8_t* bytes, size_t count, uint8_t floor, uint32_t* positions);

// The same for the values whose magnitude is at least `threshold`.
size_t find_at_least(const float* values, size_t count, float threshold, uint32_t* positions);

// Some kernels write this many positions past their last.
inline constexpr size_t kListSlack = 3;

// Writes `first` plus the position of each word of `size` bytes that differs from the base's, and
// returns their number. `positions` needs room for kListSlack more.
size_t find_changed(const void* words, const void* base, size_t size, size_t count, uint32_t first,
                    uint32_t* positions);

// The same as bits, from bit `first` on. It clears none, and needs a word to spare after the last.
void flag_changed(const void* words, const void* base, size_t size, size_t count, size_t first,
                  uint64_t* flags);

// Of the set bits in so many words. `list_flags` writes and returns as `find_changed` does.
size_t count_flags(const uint64_t* flags, size_t count);
size_t list_flags(const uint64_t* flags, size_t count, uint32_t first, uint32_t* positions);

namespace scalar {
size_t find_changed(const void* words, const void* base, size_t size, size_t count, uint32_t first,
                    uint32_t* positions);
size_t find_at_least(const float* values, size_t count, float threshold, uint32_t* positions);
size_t find_above(const uint8_t* bytes, size_t count, uint8_t floor, uint32_t* positions);
}  // namespace scalar

}  // namespace shoestring
