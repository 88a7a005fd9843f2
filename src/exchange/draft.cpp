#include "exchange/draft.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "base/dtype.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace shoestring {

Draft::Draft(Entry entry, Update update)
    : CodedEntry{std::move(entry), {}},
      update(std::move(update)),
      tiling(this->entry.tensor.dtype, this->entry.tensor.shape) {
  tiles.resize(tiling.size());
}

bool Draft::is_negotiable() const {
  // A scalar is a count or a coefficient, and costs a few bytes.
  return is_float(update.reference.dtype) && update.finite && !entry.tensor.shape.empty();
}

uint64_t cost_of(Drafts drafts) {
  uint64_t cost = 0;
  for (const Draft* draft : drafts) cost += cost_of(draft->tiles);
  return cost;
}

uint64_t values_in(Drafts drafts) {
  uint64_t values = 0;
  for (const Draft* draft : drafts) values += draft->tiling.values();
  return values;
}

std::vector<Part> parts_of(Drafts drafts) {
  std::vector<Part> parts;
  for (Draft* draft : drafts) {
    for (size_t index = 0; index < draft->tiling.size(); ++index) parts.push_back({draft, index});
  }
  return parts;
}

void for_each_part(std::span<const Part> parts, int threads,
                   const std::function<void(size_t)>& visit) {
  std::vector<std::pair<size_t, size_t>> sizes;
  uint64_t values = 0;
  for (const Part& part : parts) {
    sizes.emplace_back(part.tile().count, sizes.size());
    values += sizes.back().first;
  }
  threads = threads_for(values, threads);
  if (threads > 1) std::ranges::sort(sizes, std::greater());
  parallel_for(sizes.size(), threads, [&](size_t i) { visit(sizes[i].second); });
}

bool try_codec(Drafts drafts, CodecId codec, double tolerance, uint64_t limit, int threads) {
  const std::vector<Part> parts = parts_of(drafts);
  std::vector<Bytes> others(parts.size());
  std::atomic<uint64_t> spent = 0;
  for_each_part(parts, threads, [&](size_t i) {
    if (spent > limit) return;
    others[i] =
        find_codec(codec).codec().encode(parts[i].draft->update, parts[i].tile(), tolerance);
    spent += others[i].size();
  });
  const auto swap_tiles = [&] {
    for (size_t i = 0; i < parts.size(); ++i) std::swap(parts[i].bytes(), others[i]);
  };

  swap_tiles();
  const bool fits = cost_of(drafts) <= limit;
  if (!fits) swap_tiles();
  for (Bytes& unused : others) release(unused);
  if (!fits) return false;
  for (Draft* draft : drafts) draft->entry.codec = codec;
  return true;
}

bool try_exact(Drafts drafts, uint64_t limit, int threads) {
  constexpr double kMargin = 1.1;
  double floor = 0;
  for (const Draft* draft : drafts) floor += draft->lossless_floor;
  return floor <= kMargin * static_cast<double>(limit) &&
         try_codec(drafts, CodecId::kLossless, 1, limit, threads);
}

void clear(Drafts drafts) {
  for (Draft* draft : drafts) {
    draft->entry.codec = CodecId::kAuto;
    for (Bytes& tile : draft->tiles) release(tile);
  }
}

}  // namespace shoestring
