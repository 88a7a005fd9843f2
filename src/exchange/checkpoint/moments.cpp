#include "exchange/checkpoint/moments.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "codecs/auto/auto.h"
#include "codecs/logarithms.h"
#include "exchange/cap.h"
#include "exchange/checkpoint/batches.h"
#include "exchange/distortion.h"
#include "exchange/rank_search.h"
#include "exchange/snr.h"
#include "exchange/step_search.h"
#include "exchange/survey.h"

namespace shoestring {
namespace {

// In octaves. A value is off by at most three quarters of it, and a step of training by half of
// that.
constexpr double kCoarsestStep = 3;
// The factors get a byte for this many values.
constexpr uint64_t kValuesPerFactorByte = 512;

// The median of what the logarithms exceed those of `base` by, and their mean distance from it.
struct Spread {
  float median;
  double deviation;
};

Spread sample_spread(const Draft& draft, const Values& base) {
  const DType dtype = draft.update.reference.dtype;
  const size_t count = std::min(draft.tiling.values(), kBlock);
  std::array<size_t, kBlock> positions{};
  for (size_t i = 0; i < count; ++i)
    positions[i] = scattered_index(i, count, draft.tiling.values());
  std::array<Block, 2> scratch;
  const auto sample = [&](const Values& values, Block& room) {
    const Values logarithms = values.present() ? logarithms_of(values, dtype, 0) : values;
    return static_cast<const float*>(logarithms.gather(positions.data(), count, room));
  };
  std::vector<float> gaps(count);
  const float* now = sample(draft.update.values, scratch[0]);
  std::transform(now, now + count, sample(base, scratch[1]), gaps.begin(), std::minus());
  std::ranges::sort(gaps);
  Spread spread{gaps[count / 2], 0};
  for (const float gap : gaps) spread.deviation += std::abs(gap - spread.median);
  return spread;
}

Draft in_logarithms(const Draft& draft) {
  const Spread alone = sample_spread(draft, {});
  const Spread from_base = sample_spread(draft, draft.update.reference.base);
  Entry entry = draft.entry;
  entry.codec = CodecId::kAuto;
  entry.domain.ignores_base = alone.deviation < from_base.deviation;
  entry.domain.log_offset = static_cast<int16_t>(
      std::lround(16 * (entry.domain.ignores_base ? alone : from_base).median));

  Update update = draft.update;
  update.values = logarithms_of(update.values, update.reference.dtype, entry.domain.offset());
  update.reference.domain = entry.domain;
  update.reference = in_domain(update.reference);
  Draft logarithms(std::move(entry), std::move(update));
  logarithms.was_signed = true;  // so that the survey does not hold them above zero
  logarithms.uses = draft.uses;
  return logarithms;
}

void code_with_step(Drafts drafts, double step, int threads) {
  const std::vector<Part> parts = parts_of(drafts);
  for_each_part(parts, threads, [&](size_t i) {
    parts[i].bytes() = auto_codec().encode(parts[i].draft->update, parts[i].tile(), step);
  });
}

void keep_only_factors(Drafts drafts) {
  for (Draft* draft : drafts) {
    for (Bytes& tile : draft->tiles) release(tile);
    draft->forecasts = std::vector<Forecast>();
    draft->remainders = std::vector<Forecast>();
  }
}

}  // namespace

void drop_stale_bases(Drafts first_moments, int threads) {
  std::vector<Draft*> stale;
  for (Draft* draft : first_moments) {
    Reference& reference = draft->update.reference;
    if (!reference.base.present() || is_predicted_by(reference.dtype, draft->update.values,
                                                     reference.base, draft->tiling.values())) {
      continue;
    }
    draft->entry.domain.ignores_base = true;
    reference.base = {};
    draft->changed = false;
    draft->lossless_floor = 0;
    stale.push_back(draft);
  }
  survey(stale, Purpose::kBudget, threads);
}

SecondMoments::SecondMoments(Drafts drafts, int threads) : originals_(drafts), threads_(threads) {
  for (Draft* draft : drafts) {
    all_.push_back(&logarithms_.emplace_back(in_logarithms(*draft)));
    draft->forecasts = std::vector<Forecast>();
  }
  // The batches must not depend on the budget, as the least size does not. So they are cut for a
  // byte to each value.
  batches_ = cut_into_batches(all_, values_in(all_));
  for (const Drafts batch : batches_) {
    survey(batch, Purpose::kBudget, threads);
    add_factors(batch, values_in(batch) / kValuesPerFactorByte, {}, threads);
    code_with_step(batch, kCoarsestStep, threads);
    least_ += coarsest_.emplace_back(cost_of(batch));
    keep_only_factors(batch);
  }
  least_ += drafts.size() * sizeof(int16_t);
}

uint64_t SecondMoments::write_within(Heap& heap, uint64_t limit) {
  uint64_t spare = limit - least_;
  uint64_t values = values_in(all_);
  for (size_t i = 0; i < batches_.size(); ++i) {
    const Drafts batch = batches_[i];
    const uint64_t own = values_in(batch);
    const uint64_t extra =
        fraction_of(spare, static_cast<double>(own) / static_cast<double>(values));
    values -= own;
    // With less, a search could end on a step that is coarser still.
    if (extra > coarsest_[i] / 2) {
      survey(batch, Purpose::kBudget, threads_);
      survey_remainders(batch, threads_);
      fill_tiles(batch, std::vector<double>(batch.size(), 1), coarsest_[i] + extra, threads_);
    }
    if (cost_of(batch) <= coarsest_[i]) code_with_step(batch, kCoarsestStep, threads_);
    spare -= cost_of(batch) - coarsest_[i];
    write(heap, batch);
  }
  return limit - spare;
}

void SecondMoments::write_above_snr(Heap& heap, double snr) {
  constexpr double kFinestStep = 0x1p-14;
  for (size_t i = 0; i < all_.size(); ++i) {
    const Drafts alone = Drafts(all_).subspan(i, 1);
    const Drafts original = originals_.subspan(i, 1);
    const double limit = error_allowed(*original[0], snr, threads_);
    // The original is decoded from the logarithms' bytes, as a receiver will.
    Draft trial = original[0]->uncoded();
    trial.entry.codec = alone[0]->entry.codec;
    trial.update.reference.domain = alone[0]->entry.domain;
    trial.update.reference.product = alone[0]->update.reference.product;
    double step = kCoarsestStep;
    while (step >= kFinestStep) {
      code_with_step(alone, step, threads_);
      std::swap(trial.tiles, alone[0]->tiles);
      const double error = squared_error(std::array{&trial}, threads_);
      std::swap(trial.tiles, alone[0]->tiles);
      if (error <= limit) break;
      step *= limit > 0 ? std::min(std::sqrt(limit / error), 0.8) : 0;
    }
    if (step >= kFinestStep) {
      write(heap, alone);
    } else {
      clear(alone);
      heap.write_exactly(original);
    }
  }
}

void SecondMoments::write(Heap& heap, Drafts batch) {
  heap.write_coded(batch);
  const Drafts originals =
      originals_.subspan(static_cast<size_t>(batch.data() - all_.data()), batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    originals[i]->entry = batch[i]->entry;
    originals[i]->entry.nonnegative = true;
    originals[i]->reserved = batch[i]->reserved;
  }
}

}  // namespace shoestring
