#include "budget/log_jobs.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "codecs/arithmetic.h"
#include "codecs/logarithms.h"

namespace shoestring {
namespace {

// The median of what the logarithms exceed those of `base` by, and their mean distance from it.
struct Spread {
  float median;
  double deviation;
};

Spread sample_spread(const TensorJob& job, const Values& goal, const Values& base) {
  const DType dtype = job.update.reference.dtype;
  const size_t count = std::min(job.tiling.values(), kBlock);
  std::array<size_t, kBlock> positions{};
  for (size_t i = 0; i < count; ++i) positions[i] = scattered_index(i, count, job.tiling.values());
  std::array<Block, 2> scratch;
  const auto sample = [&](const Values& values, Block& room) {
    const Values logarithms = values.present() ? logarithms_of(values, dtype, 0) : values;
    return static_cast<const float*>(logarithms.gather(positions.data(), count, room));
  };
  std::vector<float> gaps(count);
  const float* now = sample(goal, scratch[0]);
  std::transform(now, now + count, sample(base, scratch[1]), gaps.begin(), std::minus());
  std::ranges::sort(gaps);
  Spread spread{gaps[count / 2], 0};
  for (const float gap : gaps) spread.deviation += std::abs(gap - spread.median);
  return spread;
}

// The values plus the residual, which may lower them only so far: none must reach zero.
template <class Real>
Buffer<uint8_t> add_residual(const TensorJob& job) {
  const DType dtype = job.update.reference.dtype;
  auto goals = allocate<uint8_t>(job.tiling.values() * size_of(dtype));
  UpdateReader reader(job.update);
  std::array<Block, 2> scratch;
  for (size_t first = 0; first < job.tiling.values(); first += kBlock) {
    const size_t count = std::min(kBlock, job.tiling.values() - first);
    reader.read({first, first, count});
    const Real* values = as_real<Real>(dtype, reader.values, count, scratch[0]);
    const Real* sums = as_real<Real>(dtype, reader.goal, count, scratch[1]);
    std::array<Real, kBlock> held;
    for (size_t i = 0; i < count; ++i) held[i] = std::max(sums[i], values[i] / 4);
    from_real(dtype, held.data(), count, &goals[first * size_of(dtype)]);
  }
  return goals;
}

// The update's values are logarithms already.
TensorJob job_in_domain(Entry entry, Update update, double uses) {
  entry.codec = CodecId::kAuto;
  update.residual = {};
  update.reference.domain = entry.domain;
  update.reference = in_domain(update.reference);
  TensorJob logarithms(std::move(entry), std::move(update));
  logarithms.was_signed = true;  // so that the survey does not hold them above zero
  logarithms.weighting.uses = uses;
  return logarithms;
}

}  // namespace

TensorJob in_logarithms(const TensorJob& job, Buffer<uint8_t>& room) {
  const DType dtype = job.update.reference.dtype;
  Values goal = job.update.values;
  if (job.update.residual.present()) {
    room = with_real(dtype, [&]<class Real>(Real) { return add_residual<Real>(job); });
    goal = Values(room.get(), size_of(dtype));
  }
  const Spread alone = sample_spread(job, goal, {});
  const Spread from_base = sample_spread(job, goal, job.update.reference.base);
  Entry entry = job.entry;
  entry.domain.ignores_base = alone.deviation < from_base.deviation;
  entry.domain.log_offset = static_cast<int16_t>(
      std::lround(16 * (entry.domain.ignores_base ? alone : from_base).median));

  Update update = job.update;
  update.values = logarithms_of(goal, dtype, entry.domain.offset());
  return job_in_domain(std::move(entry), std::move(update), job.weighting.uses);
}

TensorJob above_floor(const TensorJob& job, double height) {
  const DType dtype = job.update.reference.dtype;
  const double floor = sample_spread(job, job.update.values, {}).median + height;
  Entry entry = job.entry;
  entry.domain = {.ignores_base = true,
                  .log_offset = static_cast<int16_t>(16 * std::clamp(floor, 8.0, 255.0))};
  Update update = job.update;
  update.values = logarithms_of(update.values, dtype, entry.domain.offset())
                      .converted(sizeof(float), [](const void* in, size_t count, void* out) {
                        const auto* logarithms = static_cast<const float*>(in);
                        std::transform(logarithms, logarithms + count, static_cast<float*>(out),
                                       [](float above) { return std::max(above, 0.0F); });
                      });
  return job_in_domain(std::move(entry), std::move(update), job.weighting.uses);
}

void move_code(Jobs logarithms, Jobs originals) {
  for (size_t i = 0; i < logarithms.size(); ++i) {
    originals[i]->entry = logarithms[i]->entry;
    originals[i]->entry.nonnegative = true;
    std::swap(originals[i]->tiles, logarithms[i]->tiles);
    std::swap(originals[i]->context, logarithms[i]->context);
    logarithms[i]->drop_forecasts();
  }
  clear(logarithms);
}

}  // namespace shoestring
