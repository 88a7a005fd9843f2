#include "budget/tile_job.h"

#include <utility>

#include "base/parallel.h"
#include "codecs/lowrank/lowrank.h"

namespace shoestring {

void TileJob::encode(double step, AutoOptions options) const {
  bytes() = encode_auto(job->update, job->low_rank.product.get(), tile(), step, options);
}

DecodedTile TileJob::decode() const {
  const Reference& reference = job->update.reference;
  if (const auto& product = job->low_rank.product)
    return {LowRankDecoder(product), bytes(), reference, tile()};
  return {job->entry.codec_row().tile_codec(), bytes(), reference, tile()};
}

std::vector<TileJob> tile_jobs_of(Jobs jobs) {
  std::vector<TileJob> tiles;
  for (TensorJob* job : jobs) {
    for (size_t index = 0; index < job->tiling.size(); ++index) tiles.push_back({job, index});
  }
  return tiles;
}

void for_each_tile_job(std::span<const TileJob> tiles, int threads,
                       const std::function<void(size_t)>& visit) {
  std::vector<std::pair<size_t, size_t>> sizes;
  uint64_t values = 0;
  for (const TileJob& tile_job : tiles) {
    sizes.emplace_back(tile_job.tile().count, sizes.size());
    values += sizes.back().first;
  }
  threads = threads_for(values, threads);
  if (threads > 1) std::ranges::sort(sizes, std::greater());
  parallel_for(sizes.size(), threads, [&](size_t i) { visit(sizes[i].second); });
}

}  // namespace shoestring
