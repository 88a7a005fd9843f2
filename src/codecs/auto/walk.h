// The order in which a sparse grid is coded.
//
// A patch is the rows of one class crossed with the columns of one class. The walk takes the
// patches from the highest context to the lowest, each in row-major order. Nonzeros thin out
// steadily along it, so the gaps between them suit a code that follows their local mean.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "base/memory.h"
#include "codecs/auto/contexts.h"
#include "codecs/auto/grid.h"

namespace shoestring {

struct Cell {
  uint16_t row;
  uint16_t column;
};

// A decoded sparse grid. The cells are distinct and within the tile, in no simple order.
struct Nonzeros {
  explicit Nonzeros(size_t count)
      : count(count), cells(allocate<Cell>(count)), steps(allocate<float>(count + 3)) {}

  size_t count;
  Buffer<Cell> cells;
  Buffer<float> steps;  // with room to be written four at a time
};

// A grid's nonzeros in the order of the walk.
struct Stops {
  Buffer<uint32_t> gaps;   // the zeros before each
  Buffer<int32_t> levels;  // with their signs
};

// Divides numbers below 2^21 by one of at most 2^11, with a product.
class Divider {
 public:
  explicit Divider(size_t divisor) : inverse_(divide_up(uint64_t{1} << 32, divisor)) {}
  uint32_t operator()(uint32_t number) const {
    return static_cast<uint32_t>((number * inverse_) >> 32);
  }

 private:
  uint64_t inverse_;
};

class Walk {
 public:
  // `contexts` must outlive this.
  Walk(const Tile& tile, const Contexts& contexts);

  Stops find_stops(const Grid& grid) const;

  // Passes each gap in turn, and writes the cell after it. Gaps are below 2^31. Throws
  // CorruptPacket on leaving the tile.
  void advance(const uint32_t* gaps, size_t count, Cell* cells);

 private:
  // The lines of one axis, sorted by class and otherwise in order.
  struct Lines {
    explicit Lines(const Classes& classes);

    // By line: its place within its class.
    std::vector<uint32_t> ranks(const Classes& classes) const;

    std::vector<uint32_t> sizes;
    std::vector<uint32_t> firsts;
    std::vector<uint16_t> sorted;
  };

  struct Patch {
    uint32_t start;
    uint32_t end;
    uint32_t width;
    Divider by_width;
    const uint16_t* rows;
    const uint16_t* columns;
  };

  const Contexts& contexts_;
  Lines rows_;
  Lines columns_;
  Tile tile_;
  std::vector<Patch> patches_;  // without the empty ones
  size_t patch_ = 0;
  uint32_t place_ = 0;
};

}  // namespace shoestring
