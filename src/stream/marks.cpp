#include "stream/marks.h"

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

std::vector<uint32_t> Marks::offsets() const {
  std::vector<uint32_t> found(count() + kListSlack);
  if (are_all_) std::iota(found.begin(), found.end(), 0);
  list_flags(words_.data(), words_.size(), 0, found.data());
  found.resize(found.size() - kListSlack);
  return found;
}

uint64_t* Marks::words() {
  words_.resize(divide_up(tile_.count, 64) + 1);  // `flag_changed` needs one to spare.
  return words_.data();
}

}  // namespace shoestring
