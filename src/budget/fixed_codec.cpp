#include "budget/fixed_codec.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/dtype.h"
#include "base/memory.h"
#include "budget/tile_job.h"

namespace shoestring {

bool try_codec(Jobs jobs, CodecId codec, double tolerance, uint64_t limit, int threads) {
  return try_codec(
      jobs, codec, [=](const TensorJob& /*job*/) { return tolerance; }, limit, threads);
}

bool try_codec(Jobs jobs, CodecId codec, const std::function<double(const TensorJob&)>& tolerance,
               uint64_t limit, int threads) {
  const std::vector<TileJob> tiles = tile_jobs_of(jobs);
  std::vector<Bytes> others(tiles.size());
  std::atomic<uint64_t> spent = 0;
  for_each_tile_job(tiles, threads, [&](size_t i) {
    if (spent > limit) return;
    const TensorJob& job = *tiles[i].job;
    others[i] = find_codec(codec).tile_codec().encode(job.update, tiles[i].tile(), tolerance(job));
    spent += others[i].size();
  });
  const auto swap_tiles = [&] {
    for (size_t i = 0; i < tiles.size(); ++i) std::swap(tiles[i].bytes(), others[i]);
  };

  swap_tiles();
  uint64_t cost = 0;
  for (const TensorJob* job : jobs) cost += cost_of(job->tiles);
  const bool fits = cost <= limit;
  if (!fits) swap_tiles();
  for (Bytes& unused : others) release(unused);
  if (!fits) return false;
  for (TensorJob* job : jobs) {
    job->entry.codec = codec;
    job->drop_factors();
  }
  return true;
}

bool may_fit_exactly(Jobs jobs, uint64_t limit) {
  constexpr double kMargin = 1.1;
  double floor = 0;
  for (const TensorJob* job : jobs) floor += job->survey.lossless_floor;
  return floor <= kMargin * static_cast<double>(limit);
}

bool try_exact(Jobs jobs, uint64_t limit, int threads) {
  return may_fit_exactly(jobs, limit) && try_codec(jobs, CodecId::kLossless, 1, limit, threads);
}

void code_exactly(Jobs jobs, int threads) {
  try_codec(jobs, CodecId::kLossless, 1, UINT64_MAX, threads);
  for (TensorJob* job : jobs) {
    Bytes head = write_head({});
    const size_t size = size_of(job->update.reference.dtype);
    const size_t raw_size = head.size() + (job->tiling.values() * size);
    if (cost_of(*job) < raw_size + varint_size(raw_size)) continue;
    for (Bytes& tile : job->tiles) release(tile);
    head.reserve(raw_size);
    UpdateReader reader(job->update);
    for (size_t first = 0; first < job->tiling.values(); first += kBlock) {
      const size_t count = std::min(kBlock, job->tiling.values() - first);
      reader.read({first, first, count});
      const auto* values = static_cast<const uint8_t*>(reader.goal);
      head.insert(head.end(), values, values + (count * size));
    }
    job->entry.codec = CodecId::kRaw;
    job->head = std::move(head);
  }
}

}  // namespace shoestring
