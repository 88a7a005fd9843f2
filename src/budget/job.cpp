#include "budget/job.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "base/dtype.h"
#include "base/memory.h"
#include "base/names.h"
#include "base/parallel.h"
#include "base/resizing.h"
#include "policy/optimizer_state.h"
#include "policy/roles.h"

namespace shoestring {
namespace {

TensorJob job_of(Entry entry, const Base* base) {
  Tensor& tensor = entry.tensor;
  Reference reference{value_type(tensor.dtype)};
  if (entry.slot) {
    Tensor twin = (*base)[*entry.slot];
    entry.has_own_name = twin.name != tensor.name;
    if (twin.shape != tensor.shape) {
      entry.whole_shape = tensor.shape;
      tensor = crop(tensor, common_shape(tensor.shape, twin.shape));
      twin = crop(twin, tensor.shape);
    }
    if (!tensor.positions) reference.base = Values(twin);
  }
  Update update{std::move(reference), Values(stored_part(tensor))};
  return {std::move(entry), std::move(update)};
}

void keep_exact(TensorJob& job, const char* why) {
  job.recipe = parse_recipe("lossless");
  job.why_exact = why;
}

}  // namespace

TensorJob::TensorJob(Entry entry, Update update)
    : CodedEntry{std::move(entry), {}},
      update(std::move(update)),
      tiling(this->entry.tensor.dtype, stored_part(this->entry.tensor).shape) {
  tiles.resize(tiling.size());
}

bool TensorJob::may_be_lossy() const {
  // A scalar is a count or a coefficient, and costs a few bytes.
  return recipe.codec == CodecId::kAuto && is_float(update.reference.dtype) && update.finite &&
         !entry.tensor.shape.empty();
}

bool TensorJob::is_vector() const {
  return std::ranges::count_if(entry.tensor.shape, [](uint64_t length) { return length > 1; }) <= 1;
}

double TensorJob::root_mean_square() const {
  if (peak == 0) return 0;
  double sum = 0;  // The sample may have missed the peak, which counts 1.
  for (const Forecast& forecast : forecasts) sum += forecast.error(HUGE_VAL, peak);
  return peak * std::sqrt(std::min(std::max(sum, 1.0) / static_cast<double>(tiling.values()), 1.0));
}

TensorJob TensorJob::uncoded() const {
  TensorJob copy(entry, update);
  copy.entry.codec = CodecId::kAuto;
  copy.update.reference.product = nullptr;
  copy.was_signed = was_signed;
  copy.uses = uses;
  copy.scale = scale;
  copy.coarsest_step = coarsest_step;
  copy.changed = changed;
  copy.peak = peak;
  copy.lossless_floor = lossless_floor;
  copy.forecasts = forecasts;
  return copy;
}

void TensorJob::drop_factors() {
  release(factors);
  update.reference.product = nullptr;
  remainders.clear();
}

std::vector<TensorJob> make_jobs(const Tensors& tensors, const Base* base, const Roles& roles,
                                 const Policy& policy, MissingFromBase missing) {
  const size_t count = tensors.items.size();
  const bool is_checkpoint = missing != MissingFromBase::kRefused;
  const auto twins =
      base ? find_twins(tensors, *base, missing) : std::vector<std::optional<size_t>>(count);
  const std::vector<Role> assigned = assign_roles(roles, tensors, base);
  std::vector<TensorJob> jobs;
  jobs.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor& tensor = tensors.items[i];
    Entry entry{.tensor = tensor, .slot = twins[i], .role = assigned[i]};
    StateKind state = is_checkpoint ? classify_state(tensor.name) : StateKind::kNone;
    // A role of the caller's frees other state to be coded as weights are, but never a moment.
    const bool has_role = is_given(roles, tensor.name);
    if (has_role && !is_moment(state)) state = StateKind::kNone;
    if (state != StateKind::kNone && !has_role) entry.role = Role::kOptimizer;
    const Recipe recipe =
        recipe_for(policy, entry, i, /*is_optimizer_state=*/state != StateKind::kNone);
    // A selection's indices count the elements of the whole tensor.
    if (entry.slot && recipe.is_named() && (*base)[*entry.slot].shape != tensor.shape)
      entry.slot = std::nullopt;

    TensorJob& job = jobs.emplace_back(job_of(std::move(entry), base));
    job.recipe = recipe;
    if (is_extra_state(tensor.name) && !tensor.positions) {
      keep_exact(job, "is a layer's extra state");
    } else if (recipe.codec == CodecId::kAuto && base && !job.entry.slot) {
      keep_exact(job, "has no twin in the base");
    } else if (recipe.codec == CodecId::kAuto && state == StateKind::kOther) {
      keep_exact(job, "is an optimizer's state of an unknown kind, and was given no role");
    }
    if (job.entry.tensor.size() == tensor.size()) continue;
    Entry rim{.tensor = cut_rim(tensor, job.entry.tensor.shape), .role = job.entry.role};
    rim.is_rim = true;
    keep_exact(jobs.emplace_back(job_of(std::move(rim), nullptr)),
               "has rows or columns that the base lacks");
  }
  return jobs;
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
    others[i] = find_codec(codec).codec().encode(job.update, tiles[i].tile(), tolerance(job));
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
  for (const TensorJob* job : jobs) floor += job->lossless_floor;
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

void clear(Jobs jobs) {
  for (TensorJob* job : jobs) {
    job->entry.codec = CodecId::kAuto;
    job->drop_factors();
    for (Bytes& tile : job->tiles) release(tile);
  }
}

}  // namespace shoestring
