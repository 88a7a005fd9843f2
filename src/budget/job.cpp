#include "budget/job.h"

#include <algorithm>
#include <utility>

#include "base/dtype.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace shoestring {

TensorJob::TensorJob(Entry entry, Update update)
    : CodedEntry{std::move(entry), {}},
      update(std::move(update)),
      tiling(this->entry.tensor.dtype, stored_part(this->entry.tensor).shape) {
  tiles.resize(tiling.size());
}

bool TensorJob::may_be_lossy() const {
  // A scalar is a count or a coefficient, and costs a few bytes.
  return recipe.is_auto() && is_float(update.reference.dtype) && update.finite &&
         !entry.tensor.shape.empty();
}

bool TensorJob::is_vector() const {
  return std::ranges::count_if(entry.tensor.shape, [](uint64_t length) { return length > 1; }) <= 1;
}

double TensorJob::root_mean_square() const {
  if (survey.peak == 0) return 0;
  double sum = 0;  // The sample may have missed the peak, which counts 1.
  for (const Forecast& forecast : survey.forecasts) sum += forecast.error(HUGE_VAL, survey.peak);
  return survey.peak *
         std::sqrt(std::min(std::max(sum, 1.0) / static_cast<double>(tiling.values()), 1.0));
}

void TensorJob::set_survey(Survey found) {
  survey = std::move(found);
  update.finite = survey.is_finite;
  entry.nonnegative = update.reference.nonnegative =
      is_float(update.reference.dtype) && survey.is_finite && !survey.has_negative && !was_signed;
}

TensorJob TensorJob::uncoded() const {
  TensorJob copy(entry, update);
  copy.entry.codec = CodecId::kAuto;
  copy.was_signed = was_signed;
  copy.survey = survey;
  copy.weighting = weighting;
  return copy;
}

void TensorJob::drop_factors() {
  release(context);
  low_rank = {};
}

void TensorJob::drop_forecasts() {
  survey.forecasts = std::vector<Forecast>();
  low_rank.remainders = std::vector<Forecast>();
}

uint64_t cost_of(Jobs jobs) {
  uint64_t cost = 0;
  for (const TensorJob* job : jobs) cost += cost_of(*job);
  return cost;
}

uint64_t values_in(Jobs jobs) {
  uint64_t values = 0;
  for (const TensorJob* job : jobs) values += job->tiling.values();
  return values;
}

std::vector<Jobs> cut_into_batches(Jobs jobs, uint64_t limit) {
  // Subspaces take up to 4/3 of a byte for each value, and a search holds its bytes up to three
  // times.
  constexpr double kMostValues = 96 << 20;
  constexpr double kMostBytes = 48 << 20;
  const auto values = static_cast<double>(values_in(jobs));
  const double most = std::min(kMostValues, values * kMostBytes / (static_cast<double>(limit) + 1));
  std::vector<Jobs> batches;
  size_t first = 0;
  double taken = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto own = static_cast<double>(jobs[i]->tiling.values());
    if (i > first && taken + own > std::max<double>(most, 2 * kLargeValues)) {
      batches.push_back(jobs.subspan(first, i - first));
      first = i;
      taken = 0;
    }
    taken += own;
  }
  if (!jobs.empty()) batches.push_back(jobs.subspan(first));
  return batches;
}

void for_each_job(Jobs jobs, int threads, const std::function<void(size_t, int)>& visit) {
  const uint64_t values = values_in(jobs);
  threads = threads_for(values, threads);
  const auto size = [&](size_t i) { return jobs[i]->tiling.values(); };
  std::vector<size_t> small;
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (size(i) > values / 2 / static_cast<size_t>(threads)) {
      visit(i, threads);
    } else {
      small.push_back(i);
    }
  }
  std::ranges::sort(small, std::greater(), size);
  parallel_for(small.size(), threads, [&](size_t i) { visit(small[i], 1); });
}

void clear(Jobs jobs) {
  for (TensorJob* job : jobs) {
    job->entry.codec = CodecId::kAuto;
    job->drop_factors();
    for (Bytes& tile : job->tiles) release(tile);
  }
}

}  // namespace shoestring
