#include "exchange/logarithmic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/names.h"
#include "codecs/arithmetic.h"
#include "codecs/auto/auto.h"
#include "codecs/logarithms.h"
#include "exchange/cap.h"
#include "exchange/distortion.h"
#include "exchange/optimizer_state.h"
#include "exchange/rank_search.h"
#include "exchange/snr.h"
#include "exchange/step_search.h"
#include "exchange/survey.h"

namespace shoestring {
namespace {

// In octaves. A value is off by at most three quarters of it, and a step of training by half of
// that.
constexpr double kCoarsestStep = 3;

// A byte for each row and column of a small matrix, and a little more for a large one.
uint64_t bytes_for_factors(Drafts drafts) {
  uint64_t bytes = 0;
  for (const Draft* draft : drafts) {
    const Tiling& tiling = draft->tiling;
    const uint64_t lines = draft->is_vector() ? 0 : tiling.rows() + tiling.columns();
    bytes += std::clamp(lines, tiling.values() / 512, tiling.values() / 32);
  }
  return bytes;
}

// The median of what the logarithms exceed those of `base` by, and their mean distance from it.
struct Spread {
  float median;
  double deviation;
};

Spread sample_spread(const Draft& draft, const Values& goal, const Values& base) {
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
  const float* now = sample(goal, scratch[0]);
  std::transform(now, now + count, sample(base, scratch[1]), gaps.begin(), std::minus());
  std::ranges::sort(gaps);
  Spread spread{gaps[count / 2], 0};
  for (const float gap : gaps) spread.deviation += std::abs(gap - spread.median);
  return spread;
}

// The values plus the residual, which may lower them only so far: none must reach zero.
template <class Real>
Buffer<uint8_t> add_residual(const Draft& draft) {
  const DType dtype = draft.update.reference.dtype;
  auto goals = allocate<uint8_t>(draft.tiling.values() * size_of(dtype));
  UpdateReader reader(draft.update);
  std::array<Block, 2> scratch;
  for (size_t first = 0; first < draft.tiling.values(); first += kBlock) {
    const size_t count = std::min(kBlock, draft.tiling.values() - first);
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
Draft draft_in_domain(Entry entry, Update update, double uses) {
  entry.codec = CodecId::kAuto;
  update.residual = {};
  update.reference.domain = entry.domain;
  update.reference = in_domain(update.reference);
  Draft logarithms(std::move(entry), std::move(update));
  logarithms.was_signed = true;  // so that the survey does not hold them above zero
  logarithms.uses = uses;
  return logarithms;
}

Draft in_logarithms(const Draft& draft, const Values& goal) {
  const DType dtype = draft.update.reference.dtype;
  const Spread alone = sample_spread(draft, goal, {});
  const Spread from_base = sample_spread(draft, goal, draft.update.reference.base);
  Entry entry = draft.entry;
  entry.domain.ignores_base = alone.deviation < from_base.deviation;
  entry.domain.log_offset = static_cast<int16_t>(
      std::lround(16 * (entry.domain.ignores_base ? alone : from_base).median));

  Update update = draft.update;
  update.values = logarithms_of(goal, dtype, entry.domain.offset());
  return draft_in_domain(std::move(entry), std::move(update), draft.uses);
}

// Its logarithms with no base, raised to `height` octaves above the median of a sample of them.
Draft above_floor(const Draft& draft, double height) {
  const DType dtype = draft.update.reference.dtype;
  const double floor = sample_spread(draft, draft.update.values, {}).median + height;
  Entry entry = draft.entry;
  entry.domain = {.ignores_base = true,
                  .log_offset = static_cast<int16_t>(16 * std::clamp(floor, 8.0, 255.0))};
  Update update = draft.update;
  update.values = logarithms_of(update.values, dtype, entry.domain.offset())
                      .converted(sizeof(float), [](const void* in, size_t count, void* out) {
                        const auto* logarithms = static_cast<const float*>(in);
                        std::transform(logarithms, logarithms + count, static_cast<float*>(out),
                                       [](float above) { return std::max(above, 0.0F); });
                      });
  Draft raised = draft_in_domain(std::move(entry), std::move(update), draft.uses);
  raised.coarsest_step = kCoarsestStep;
  return raised;
}

void move_code(Drafts logarithms, Drafts originals) {
  for (size_t i = 0; i < logarithms.size(); ++i) {
    originals[i]->entry = logarithms[i]->entry;
    originals[i]->entry.nonnegative = true;
    std::swap(originals[i]->tiles, logarithms[i]->tiles);
    std::swap(originals[i]->factors, logarithms[i]->factors);
    logarithms[i]->forecasts = std::vector<Forecast>();
  }
  clear(logarithms);
}

void code_with_step(Drafts drafts, double step, int threads) {
  const std::vector<Part> parts = parts_of(drafts);
  for_each_part(parts, threads, [&](size_t i) {
    parts[i].bytes() = auto_codec().encode(parts[i].draft->update, parts[i].tile(), step);
  });
}

// Such as "weight_scale", "weight_scale_inv", "scales" and "weight.absmax".
bool is_named_as_scale(std::string_view name) {
  const std::vector<std::string_view> parts = split_name(name.substr(0, name.rfind('@')));
  std::string words = "_";
  words.append(parts.empty() ? "" : parts.back()).push_back('_');
  constexpr std::array<std::string_view, 3> kWords = {"_scale_", "_scales_", "_absmax_"};
  return std::ranges::any_of(kWords, [&](auto word) { return words.find(word) != words.npos; });
}

void keep_only_factors(Drafts drafts) {
  for (Draft* draft : drafts) {
    for (Bytes& tile : draft->tiles) release(tile);
    draft->forecasts = std::vector<Forecast>();
    draft->remainders = std::vector<Forecast>();
  }
}

}  // namespace

Magnitude classify_magnitude(const Draft& draft) {
  const Entry& entry = draft.entry;
  // Where one optimizer has squares under a name, another may have a mean.
  if (!entry.nonnegative || entry.role == Role::kGradient) return Magnitude::kNone;
  const StateKind state = classify_state(entry.tensor.name);
  if (state == StateKind::kSecondMoment ||
      (entry.role == Role::kOptimizer && state != StateKind::kFirstMoment)) {
    return Magnitude::kSecondMoment;
  }
  // A vector that has a base is more likely a weight that is learnt, and needs its residual.
  const bool may_be_learnt = draft.has_feedback || (entry.slot && draft.is_vector());
  return !may_be_learnt && is_named_as_scale(entry.tensor.name) ? Magnitude::kScale
                                                                : Magnitude::kNone;
}

LogarithmicCoder::LogarithmicCoder(Drafts drafts, int threads)
    : originals_(drafts), threads_(threads) {
  for (const Draft* draft : drafts) {
    const DType dtype = draft->update.reference.dtype;
    Values goal = draft->update.values;
    if (draft->update.residual.present()) {
      goals_.push_back(
          with_real(dtype, [&]<class Real>(Real) { return add_residual<Real>(*draft); }));
      goal = Values(goals_.back().get(), size_of(dtype));
    }
    all_.push_back(&logarithms_.emplace_back(in_logarithms(*draft, goal)));
  }
  // The batches must not depend on the budget, as the least size does not. So they are cut for a
  // byte to each value.
  batches_ = cut_into_batches(all_, values_in(all_));
  for (const Drafts batch : batches_) {
    survey(batch, Purpose::kBudget, threads);
    add_factors(batch, bytes_for_factors(batch), {}, threads);
    code_with_step(batch, kCoarsestStep, threads);
    least_ += coarsest_.emplace_back(cost_of(batch));
    keep_only_factors(batch);
    for (Draft* draft : batch) draft->coarsest_step = kCoarsestStep;
  }
  least_ += drafts.size() * sizeof(int16_t);
}

uint64_t LogarithmicCoder::code_within(uint64_t limit, bool must_fill, const Take& take) {
  uint64_t spare = limit - least_;
  uint64_t values = values_in(all_);
  for (size_t i = 0; i < batches_.size(); ++i) {
    const Drafts batch = batches_[i];
    const uint64_t own = values_in(batch);
    const uint64_t extra =
        fraction_of(spare, static_cast<double>(own) / static_cast<double>(values));
    values -= own;
    if (extra > coarsest_[i] / (must_fill ? 32 : 2)) {
      survey(batch, Purpose::kBudget, threads_);
      survey_remainders(batch, threads_);
      fill_tiles(batch, std::vector<double>(batch.size(), 1), coarsest_[i] + extra, threads_);
    }
    if (cost_of(batch) <= coarsest_[i]) code_with_step(batch, kCoarsestStep, threads_);
    spare -= cost_of(batch) - coarsest_[i];
    hand_over(batch, take);
  }
  return limit - spare;
}

void LogarithmicCoder::code_above_snr(double snr, const Take& take) {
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
    if (step < kFinestStep) {
      code_exactly(original, threads_);
    } else if (!try_exact(original, cost_of(alone) + sizeof(int16_t), threads_)) {
      hand_over(alone, take);
      continue;
    }
    clear(alone);
    take(original);
  }
}

void LogarithmicCoder::hand_over(Drafts batch, const Take& take) {
  const Drafts originals =
      originals_.subspan(static_cast<size_t>(batch.data() - all_.data()), batch.size());
  move_code(batch, originals);
  take(originals);
}

uint64_t code_above_floors(Drafts drafts, uint64_t limit, int threads) {
  const uint64_t offsets = drafts.size() * sizeof(int16_t);
  std::deque<Draft> raised;
  std::vector<Draft*> all;
  const auto fits = [&](double height) {
    raised.clear();
    all.clear();
    for (const Draft* draft : drafts)
      all.push_back(&raised.emplace_back(above_floor(*draft, height)));
    code_with_step(all, kCoarsestStep, threads);
    return offsets + cost_of(all) <= limit;
  };
  // The highest floor is float32's largest value, and leaves nothing to code.
  double height = 256;
  for (double stride = 256; stride >= 0.25; stride /= 2) {
    if (fits(height - stride)) height -= stride;
  }
  fits(height);
  survey(all, Purpose::kBudget, threads);
  clear(all);
  fill_tiles(all, std::vector<double>(all.size(), 1), limit - offsets, threads);
  const uint64_t cost = offsets + cost_of(all);
  move_code(all, drafts);
  return cost;
}

}  // namespace shoestring
