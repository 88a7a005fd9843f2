#include "codecs/auto/walk.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <utility>

#include "kernels/select.h"

namespace shoestring {

Walk::Lines::Lines(const Classes& classes)
    : sizes(classes.sizes()), firsts(sizes.size()), sorted(classes.of_line.size()) {
  std::exclusive_scan(sizes.begin(), sizes.end(), firsts.begin(), 0U);
  if (sizes.size() == 1) {
    std::iota(sorted.begin(), sorted.end(), 0);
    return;
  }
  std::vector<uint32_t> next = firsts;
  for (size_t line = 0; line < sorted.size(); ++line) {
    sorted[next[classes.of_line[line]]++] = static_cast<uint16_t>(line);
  }
}

std::vector<uint32_t> Walk::Lines::ranks(const Classes& classes) const {
  std::vector<uint32_t> ranks(sorted.size());
  for (uint32_t i = 0; i < sorted.size(); ++i) {
    ranks[sorted[i]] = i - firsts[classes.of_line[sorted[i]]];
  }
  return ranks;
}

Walk::Walk(const Tile& tile, const Contexts& contexts)
    : contexts_(contexts), rows_(contexts.rows), columns_(contexts.columns), tile_(tile) {
  std::vector<std::pair<size_t, size_t>> pairs;
  for (size_t row = 0; row < rows_.sizes.size(); ++row) {
    for (size_t column = 0; column < columns_.sizes.size(); ++column) {
      if (rows_.sizes[row] != 0 && columns_.sizes[column] != 0) pairs.emplace_back(row, column);
    }
  }
  std::ranges::stable_sort(pairs, std::greater(), [&](const std::pair<size_t, size_t>& pair) {
    return contexts.rows.scores[pair.first] + contexts.columns.scores[pair.second];
  });
  uint32_t start = 0;
  for (const auto& [row, column] : pairs) {
    const uint32_t width = columns_.sizes[column];
    const uint32_t end = start + (rows_.sizes[row] * width);
    patches_.push_back({start, end, width, Divider(width), &rows_.sorted[rows_.firsts[row]],
                        &columns_.sorted[columns_.firsts[column]]});
    start = end;
  }
}

// A counting sort by patch. Within a patch, the walk keeps the grid's own order.
Stops Walk::find_stops(const Grid& grid) const {
  const size_t count = grid.nonzeros();
  const auto offsets = allocate<uint32_t>(count);
  find_above(grid.tokens.get(), grid.tile.count, 0, offsets.get());

  const uint8_t* row_classes = contexts_.rows.of_line.data();
  const uint8_t* column_classes = contexts_.columns.of_line.data();
  const auto key_of = [&](size_t row, size_t column) {
    return (row_classes[row] * kMaxClasses) + column_classes[column];
  };
  struct Bucket {
    uint32_t start;
    uint32_t width;
    uint32_t next;
  };
  std::array<Bucket, kMaxClasses * kMaxClasses> buckets{};
  const auto width = static_cast<uint32_t>(grid.tile.width);
  const Divider by_width(width);
  for (size_t i = 0; i < count; ++i) {
    const uint32_t row = by_width(offsets[i]);
    ++buckets[key_of(row, offsets[i] - (row * width))].next;
  }
  uint32_t before = 0;
  for (const Patch& patch : patches_) {
    Bucket& bucket = buckets[key_of(patch.rows[0], patch.columns[0])];
    before += std::exchange(bucket, {patch.start, patch.width, before}).next;
  }

  const std::vector<uint32_t> row_ranks = rows_.ranks(contexts_.rows);
  const std::vector<uint32_t> column_ranks = columns_.ranks(contexts_.columns);
  Stops stops{allocate<uint32_t>(count), allocate<int32_t>(count)};
  auto large = grid.large.begin();
  for (size_t i = 0; i < count; ++i) {
    const uint32_t row = by_width(offsets[i]);
    const uint32_t column = offsets[i] - (row * width);
    const uint8_t token = grid.tokens[offsets[i]];
    const int32_t level = token < kFirstLargeToken ? bucket_of_token(token) : *large++;
    Bucket& bucket = buckets[key_of(row, column)];
    const uint32_t stop = bucket.next++;
    stops.gaps[stop] = bucket.start + (row_ranks[row] * bucket.width) + column_ranks[column];
    stops.levels[stop] = level * (1 - (2 * (token & 1)));
  }
  for (size_t i = count - 1; i > 0; --i) stops.gaps[i] -= stops.gaps[i - 1] + 1;
  return stops;
}

void Walk::advance(const uint32_t* gaps, size_t count, Cell* cells) {
  const auto refuse = [] { throw_malformed("a level lies outside its tile"); };
  uint32_t place = place_;
  for (size_t i = 0; i < count;) {
    if (place + gaps[i] >= patches_.back().end) refuse();
    while (place + gaps[i] >= patches_[patch_].end) ++patch_;
    const Patch patch = patches_[patch_];
    for (; i < count && place + gaps[i] < patch.end; ++i) {
      const uint32_t inside = place + gaps[i] - patch.start;
      const uint32_t rank = patch.by_width(inside);
      cells[i] = {patch.rows[rank], patch.columns[inside - (rank * patch.width)]};
      place += gaps[i] + 1;
    }
  }
  place_ = place;

  if (patches_.back().end == tile_.count) return;
  for (const Cell cell : std::span(cells, count)) {
    if ((cell.row * tile_.width) + cell.column >= tile_.count) refuse();
  }
}

}  // namespace shoestring
