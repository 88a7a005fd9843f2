// Rows and columns sorted into classes by their mean level.
//
// A value's context is the sum of the scores of its row's class and its column's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codecs/auto/grid.h"
#include "kernels/range_coder.h"

namespace shoestring {

inline constexpr size_t kMaxClasses = 16;
inline constexpr int kMaxScore = 100;

// The classes of one axis. Rows and columns alike are called lines.
struct Classes {
  std::vector<int> scores;       // by class: its mean level in half octaves, ascending from 0
  std::vector<uint8_t> of_line;  // by line: its class

  std::vector<uint32_t> sizes() const;
};

struct Contexts {
  Classes rows;
  Classes columns;
};

// As many classes as pay for themselves, which may be just one. The grid has a nonzero level.
Contexts choose_contexts(const Grid& grid);

// Lines are coded adaptively, or by a prefix code, which is faster.
void write_contexts(RangeEncoder& out, const Contexts& contexts, bool adaptive);
Contexts read_contexts(RangeDecoder& in, const Tile& tile, bool adaptive);

}  // namespace shoestring
