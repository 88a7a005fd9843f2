#include "budget/survey.h"

#include <array>
#include <cstring>

#include "base/dtype.h"
#include "codecs/arithmetic.h"
#include "codecs/lossless/lossless.h"
#include "codecs/lowrank/product.h"
#include "kernels/difference.h"

namespace shoestring {
namespace {

struct Findings {
  Scan scan;
  bool changed = false;
  double lossless_floor = 0;
};

// Looks at the differences of a floating-point tile, run by run.
template <class Real>
class Sampler {
 public:
  Sampler(DType dtype, const Tile& tile, bool for_budget)
      : dtype_(dtype), stride_(Forecast::stride(tile)), next_(for_budget ? 0 : tile.count) {
    bins.resize(for_budget ? divide_up(tile.count, stride_) : 0);
  }

  Scan look(const UpdateReader& reader, const Run& run) {
    const Real* base = as_real<Real>(dtype_, reader.base, run.count, base_scratch_);
    const Real* goal = as_real<Real>(dtype_, reader.values, run.count, goal_scratch_);
    Scan found = scan(goal, base, run.count);
    if (reader.goal != reader.values) {
      goal = as_real<Real>(dtype_, reader.goal, run.count, goal_scratch_);
      found.peak = scan(goal, base, run.count).peak;
    }
    uint16_t* bin = bins.data() + std::min(next_ / stride_, bins.size());
    size_t i = next_ - run.offset;
    for (; i < run.count; i += stride_) *bin++ = Histogram::bin_of(saturate(goal[i] - base[i]));
    next_ = run.offset + i;
    return found;
  }

  std::vector<uint16_t> bins;

 private:
  DType dtype_;
  size_t stride_;
  size_t next_;
  Block base_scratch_;
  Block goal_scratch_;
};

template <class Real>
Findings survey_part(const TileJob& tile_job, Purpose purpose) {
  const Update& update = tile_job.job->update;
  const DType dtype = update.reference.dtype;
  const Tile tile = tile_job.tile();
  const Recipe& recipe = tile_job.job->recipe;
  const bool for_budget =
      purpose == Purpose::kBudget && is_float(dtype) && recipe.codec == CodecId::kAuto;
  const bool is_cursory = purpose == Purpose::kPlain && !recipe.is_named();

  Findings found;
  Sampler<Real> sampler(dtype, tile, for_budget);
  UpdateReader reader(update);
  const auto differs = [&](const void* values, const Run& run) {
    return std::memcmp(values, reader.base, run.count * size_of(dtype)) != 0;
  };
  tile.for_each_run([&](const Run& run) {
    if (found.changed && (!is_float(dtype) || (is_cursory && found.scan.negative))) return;
    reader.read(run);
    if (is_float(dtype)) found.scan.merge(sampler.look(reader, run));
    found.changed = found.changed || differs(reader.goal, run) || differs(reader.values, run);
  });
  if (for_budget && found.changed && found.scan.finite) {
    tile_job.job->forecasts[tile_job.index] = {tile, size_of(dtype), sampler.bins, found.scan.peak};
    found.lossless_floor = lossless_floor(update, tile);
  }
  return found;
}

// The product is worked out at the sampled places alone.
template <class Real>
Forecast forecast_remainder(const TileJob& tile_job) {
  const Update& update = tile_job.job->update;
  const Product& product = *update.reference.product;
  const DType dtype = update.reference.dtype;
  const Tile tile = tile_job.tile();
  const size_t stride = Forecast::stride(tile);
  UpdateReader reader(update);
  Block goal_scratch;
  Block base_scratch;
  std::array<size_t, kBlock> positions;
  std::array<float, kBlock> predictions;
  std::vector<uint16_t> bins;
  double peak = 0;
  for (size_t offset = 0, row = 0, column = 0; offset < tile.count;) {
    size_t count = 0;
    for (; count < kBlock && offset < tile.count; ++count, offset += stride) {
      positions[count] = tile.position(row, column);
      predictions[count] = product.at(tile.first_row() + row, tile.first_column() + column);
      for (column += stride; column >= tile.width; column -= tile.width) ++row;
    }
    reader.gather(positions.data(), count);
    const Real* goal = as_real<Real>(dtype, reader.goal, count, goal_scratch);
    const Real* base = as_real<Real>(dtype, reader.base, count, base_scratch);
    for (size_t i = 0; i < count; ++i) {
      const double left = saturate<double>(goal[i] - (base[i] + (predictions[i] * product.unit())));
      bins.push_back(Histogram::bin_of(left));
      peak = std::max(peak, std::abs(left));
    }
  }
  return {tile, size_of(dtype), bins, peak};
}

}  // namespace

void survey(Jobs jobs, Purpose purpose, int threads) {
  const bool for_budget = purpose == Purpose::kBudget;
  for (TensorJob* job : jobs) job->forecasts.resize(for_budget ? job->tiling.size() : 0);
  const std::vector<TileJob> tiles = tile_jobs_of(jobs);
  std::vector<Findings> findings(tiles.size());
  for_each_tile_job(tiles, threads, [&](size_t i) {
    findings[i] = with_real(tiles[i].job->update.reference.dtype,
                            [&]<class Real>(Real) { return survey_part<Real>(tiles[i], purpose); });
  });

  auto found = findings.begin();
  for (TensorJob* job : jobs) {
    Scan whole;
    for (size_t left = job->tiling.size(); left > 0; --left, ++found) {
      whole.merge(found->scan);
      job->changed = job->changed || found->changed;
      job->lossless_floor += found->lossless_floor;
    }
    Reference& reference = job->update.reference;
    job->peak = whole.peak;
    job->update.finite = whole.finite;
    reference.nonnegative =
        is_float(reference.dtype) && whole.finite && !whole.negative && !job->was_signed;
    job->entry.nonnegative = reference.nonnegative;
  }
}

void survey_remainders(Jobs jobs, int threads) {
  std::vector<TileJob> tiles = tile_jobs_of(jobs);
  std::erase_if(tiles,
                [](const TileJob& tile_job) { return !tile_job.job->update.reference.product; });
  for (const TileJob& tile_job : tiles)
    tile_job.job->remainders.resize(tile_job.job->tiling.size());
  for_each_tile_job(tiles, threads, [&](size_t i) {
    const TileJob& tile_job = tiles[i];
    tile_job.job->remainders[tile_job.index] =
        with_real(tile_job.job->update.reference.dtype,
                  [&]<class Real>(Real) { return forecast_remainder<Real>(tile_job); });
  });
}

}  // namespace shoestring
