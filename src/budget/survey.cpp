#include "budget/survey.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "budget/tile_job.h"
#include "codecs/arithmetic.h"
#include "codecs/lossless/lossless.h"
#include "codecs/lowrank/product.h"
#include "kernels/difference.h"

namespace shoestring {
namespace {

struct TileSurvey {
  Scan scan;
  bool is_changed = false;
  double length = 0;
  double lossless_floor = 0;
  Forecast forecast;
};

// Looks at the differences of a floating-point tile, run by run.
template <class Real>
class Sampler {
 public:
  Sampler(DType dtype, const Tile& tile, bool is_sampled, bool is_measured)
      : dtype_(dtype),
        is_measured_(is_measured),
        stride_(Forecast::stride(tile)),
        next_(is_sampled ? 0 : tile.count) {
    bins.resize(is_sampled ? divide_up(tile.count, stride_) : 0);
  }

  Scan look(const UpdateReader& reader, const Run& run) {
    const Real* base = as_real<Real>(dtype_, reader.base, run.count, base_scratch_);
    const Real* goal = as_real<Real>(dtype_, reader.values, run.count, goal_scratch_);
    Scan found = scan(goal, base, run.count);
    if (is_measured_) length = std::hypot(length, distance(goal, base, run.count));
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
  double length = 0;

 private:
  DType dtype_;
  bool is_measured_;
  size_t stride_;
  size_t next_;
  Block base_scratch_;
  Block goal_scratch_;
};

template <class Real>
TileSurvey survey_tile(const TileJob& tile_job, Forecasts forecasts) {
  const TensorJob& job = *tile_job.job;
  const DType dtype = job.update.reference.dtype;
  const Tile tile = tile_job.tile();
  const bool has_budget = forecasts == Forecasts::kTaken;
  const bool is_sampled = has_budget && is_float(dtype) && job.recipe.is_auto();
  const bool reads_all =
      has_budget || job.has_feedback || job.reports_error || job.recipe.is_named();

  TileSurvey found;
  Sampler<Real> sampler(dtype, tile, is_sampled, job.reports_error);
  UpdateReader reader(job.update);
  const auto differs = [&](const void* values, const Run& run) {
    return std::memcmp(values, reader.base, run.count * size_of(dtype)) != 0;
  };
  tile.for_each_run([&](const Run& run) {
    if (found.is_changed && (!is_float(dtype) || (!reads_all && found.scan.negative))) return;
    reader.read(run);
    if (is_float(dtype)) found.scan.merge(sampler.look(reader, run));
    found.is_changed = found.is_changed || differs(reader.goal, run) || differs(reader.values, run);
  });
  found.length = sampler.length;
  if (is_sampled && found.is_changed && found.scan.finite) {
    found.forecast = {tile, size_of(dtype), sampler.bins, found.scan.peak};
    found.lossless_floor = lossless_floor(job.update, tile);
  }
  return found;
}

Survey merge(std::span<TileSurvey> tiles, Forecasts forecasts) {
  Survey survey;
  Scan scan;
  for (TileSurvey& tile : tiles) {
    scan.merge(tile.scan);
    survey.is_changed = survey.is_changed || tile.is_changed;
    survey.length = std::hypot(survey.length, tile.length);
    survey.lossless_floor += tile.lossless_floor;
    if (forecasts == Forecasts::kTaken) survey.forecasts.push_back(std::move(tile.forecast));
  }
  survey.is_finite = scan.finite;
  survey.has_negative = scan.negative;
  survey.peak = scan.peak;
  return survey;
}

// The product is worked out at the sampled places alone.
template <class Real>
Forecast forecast_remainder(const TileJob& tile_job) {
  const Update& update = tile_job.job->update;
  const Product& product = *tile_job.job->low_rank.product;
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

void survey_jobs(Jobs jobs, Forecasts forecasts, int threads) {
  const std::vector<TileJob> tiles = tile_jobs_of(jobs);
  std::vector<TileSurvey> found(tiles.size());
  for_each_tile_job(tiles, threads, [&](size_t i) {
    found[i] = with_real(tiles[i].job->update.reference.dtype,
                         [&]<class Real>(Real) { return survey_tile<Real>(tiles[i], forecasts); });
  });
  std::span<TileSurvey> rest = found;
  for (TensorJob* job : jobs) {
    job->set_survey(merge(rest.first(job->tiling.size()), forecasts));
    rest = rest.subspan(job->tiling.size());
  }
}

void survey_remainders(Jobs jobs, int threads) {
  std::vector<TileJob> tiles = tile_jobs_of(jobs);
  std::erase_if(tiles, [](const TileJob& tile_job) { return !tile_job.job->low_rank.product; });
  for (const TileJob& tile_job : tiles)
    tile_job.job->low_rank.remainders.resize(tile_job.job->tiling.size());
  for_each_tile_job(tiles, threads, [&](size_t i) {
    const TileJob& tile_job = tiles[i];
    tile_job.job->low_rank.remainders[tile_job.index] =
        with_real(tile_job.job->update.reference.dtype,
                  [&]<class Real>(Real) { return forecast_remainder<Real>(tile_job); });
  });
}

}  // namespace shoestring
