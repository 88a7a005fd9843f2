// Which values of a tile have changed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codecs/tiling.h"

namespace shoestring {

// One bit for each value, or no memory at all if none or all are marked.
class Marks {
 public:
  explicit Marks(const Tile& tile) : tile_(tile) {}

  const Tile& tile() const { return tile_; }
  bool any() const { return are_all_ || !words_.empty(); }
  size_t count() const;

  void clear() { *this = Marks(tile_); }
  void mark_all();
  void mark(std::span<const size_t> positions);
  // Marks the values of `size` bytes that differ from the base's.
  void mark_changed(const Run& run, const void* values, const void* base, size_t size);

  std::vector<uint32_t> offsets() const;  // in the tile, ascending

 private:
  uint64_t* words();

  Tile tile_;
  bool are_all_ = false;
  std::vector<uint64_t> words_;
};

}  // namespace shoestring
