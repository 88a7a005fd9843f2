#include "stream/marks.h"

#include <array>
#include <cstring>
#include <numeric>

#include "base/bytes.h"
#include "kernels/select.h"

namespace shoestring {

size_t Marks::count() const {
  return are_all_ ? tile_.count : count_flags(words_.data(), words_.size());
}

void Marks::mark_all() {
  clear();
  are_all_ = true;
}

void Marks::mark(std::span<const size_t> positions) {
  if (are_all_ || positions.empty()) return;
  uint64_t* flags = words();
  const Tile tile = tile_;
  for (const size_t position : positions) {
    const size_t offset = tile.stride == tile.width ? position - tile.first : tile.offset(position);
    flags[offset / 64] |= uint64_t{1} << (offset % 64);
  }
}

void Marks::mark_changed(const Run& run, const void* values, const void* base, size_t size) {
  if (are_all_ || std::memcmp(values, base, run.count * size) == 0) return;
  flag_changed(values, base, size, run.count, run.offset, words());
}

void Marks::for_each_batch(const std::function<void(std::span<const size_t>)>& visit) const {
  std::array<uint32_t, kBlock + kListSlack> offsets;
  std::array<size_t, kBlock> positions;
  const Cells cells(tile_);
  for (size_t first = 0; any() && first < tile_.count; first += kBlock) {
    size_t count = std::min(kBlock, tile_.count - first);
    if (are_all_) {
      std::iota(offsets.begin(), offsets.end(), static_cast<uint32_t>(first));
    } else {
      count = list_flags(&words_[first / 64], divide_up(count, 64), static_cast<uint32_t>(first),
                         offsets.data());
    }
    for (size_t i = 0; i < count; ++i) positions[i] = cells.position(offsets[i]);
    visit({positions.data(), count});
  }
}

uint64_t* Marks::words() {
  words_.resize(divide_up(tile_.count, 64) + 1);  // `flag_changed` needs one to spare.
  return words_.data();
}

}  // namespace shoestring
