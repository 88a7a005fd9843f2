#include "codecs/auto/contexts.h"

#include <cmath>
#include <utility>

namespace shoestring {
namespace {

// Levels are taken to be geometric with their line's mean.
Classes classes_of(std::span<const uint32_t> sums, size_t line_length) {
  return choose_classes(sums, [length = static_cast<double>(line_length)](double sum) {
    const double mean = sum / length;
    return mean == 0 ? 0 : length * (((1 + mean) * std::log2(1 + mean)) - (mean * std::log2(mean)));
  });
}

}  // namespace

Contexts choose_contexts(const Grid& grid) {
  return {classes_of(grid.row_sums, grid.tile.width),
          classes_of(grid.column_sums, grid.tile.rows())};
}

void write_contexts(RangeEncoder& out, const Contexts& contexts, bool adaptive) {
  write_classes(out, contexts.rows, adaptive);
  write_classes(out, contexts.columns, adaptive);
}

Contexts read_contexts(RangeDecoder& in, const Tile& tile, bool adaptive) {
  Classes rows = read_classes(in, tile.rows(), adaptive);
  return {std::move(rows), read_classes(in, tile.width, adaptive)};
}

}  // namespace shoestring
