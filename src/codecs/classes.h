// Rows or columns sorted into classes by how large their values are.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/range_coder.h"

namespace shoestring {

inline constexpr size_t kMaxClasses = 16;
inline constexpr int kMaxScore = 100;

// The classes of one axis. Rows and columns alike are called lines.
struct Classes {
  std::vector<int> scores;       // by class: its mean sum in half octaves, ascending from 0
  std::vector<uint8_t> of_line;  // by line: its class

  std::vector<uint32_t> sizes() const;
};

// As many classes as pay for themselves, which may be just one. Not all `sums` are 0.
// `line_bits` is what a line costs to code, given the mean sum of its class.
using LineBits = std::function<double(double)>;
Classes choose_classes(std::span<const uint32_t> sums, const LineBits& line_bits);

// Lines are coded adaptively, or by a prefix code, which is faster.
void write_classes(RangeEncoder& out, const Classes& classes, bool adaptive);
Classes read_classes(RangeDecoder& in, size_t line_count, bool adaptive);

}  // namespace shoestring
