#include "budget/magnitudes.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <string>

#include "base/names.h"
#include "base/text.h"
#include "budget/cap.h"
#include "budget/fixed_codec.h"
#include "budget/limit.h"
#include "budget/logarithmic.h"
#include "budget/snr.h"
#include "policy/optimizer_state.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// A wrong guess only costs bytes, so these go further than `classify_state`.
bool is_named_as_second_moment(std::string_view name) {
  return mentions(name, {"avg_sq", "square_avg", "second_moment", "_nu_"}) ||
         (name != "v" && mentions(name, {"_v_"}));
}

bool is_named_as_scale(std::string_view name) {
  const std::vector<std::string_view> tiles = split_name(name.substr(0, name.rfind('@')));
  return !tiles.empty() && mentions(tiles.back(), {"scale", "scaling", "absmax"}) &&
         !mentions(tiles.back(), {"grayscale", "greyscale", "scaled"});
}

std::vector<TensorJob*> all_of(Magnitude magnitude, Jobs jobs) {
  std::vector<TensorJob*> found;
  std::ranges::copy_if(jobs, std::back_inserter(found),
                       [&](const TensorJob* job) { return classify_magnitude(*job) == magnitude; });
  return found;
}

// As a role's, a share goes by the square root of the number of values.
double weight_of(Jobs jobs) { return std::sqrt(values_in(jobs)); }

// The second moments or the scales.
class Group {
 public:
  Group(std::vector<TensorJob*> jobs, int threads)
      : jobs_(std::move(jobs)), threads_(threads), coder_(std::in_place, jobs_, threads) {
    is_exact_ = try_exact(jobs_, coder_->least(), threads);
    cost_ = is_exact_ ? cost_of(jobs_) : coder_->least();
  }

  uint64_t cost() const { return cost_; }
  bool is_exact() const { return is_exact_; }
  double weight() const { return is_exact_ ? 0 : weight_of(jobs_); }

  // Has second moments do with less than their coarsest logarithms take, if `limit` is less.
  void hold_to(uint64_t limit) {
    if (cost_ <= limit) return;
    is_exact_ = false;
    cost_ = std::max<uint64_t>(limit, jobs_.size() * sizeof(int16_t));
  }

  // Codes the jobs in at most this much more than they cost so far.
  void add_bytes(uint64_t more) {
    if (is_exact_) return;
    for (TensorJob* job : jobs_) job->entry.domain = {};
    is_exact_ = try_exact(jobs_, cost_ + more, threads_);
    if (is_exact_) {
      cost_ = cost_of(jobs_);
      return;
    }
    if (!coder_) coder_.emplace(jobs_, threads_);
    cost_ = coder_->least() <= cost_ + more
                ? coder_->code_within(cost_ + more, /*must_fill=*/true, [](Jobs /*coded*/) {})
                : code_above_floors(jobs_, cost_ + more, threads_);
    coder_.reset();
  }

 private:
  std::vector<TensorJob*> jobs_;
  int threads_;
  std::optional<LogarithmicCoder> coder_;
  bool is_exact_ = false;
  uint64_t cost_ = 0;
};

}  // namespace

Magnitude classify_magnitude(const TensorJob& job) {
  const Entry& entry = job.entry;
  // Where one optimizer has squares under a name, another may have a mean.
  if (!entry.nonnegative || entry.role == Role::kGradient) return Magnitude::kNone;
  const StateKind state = classify_state(entry.tensor.name);
  const bool looks_so = state == StateKind::kNone && !entry.is_statistic() &&
                        is_named_as_second_moment(entry.tensor.name);
  if (state == StateKind::kSecondMoment || looks_so ||
      (entry.role == Role::kOptimizer && state != StateKind::kFirstMoment)) {
    return Magnitude::kSecondMoment;
  }
  // A vector that has a base is more likely a weight that is learnt, and needs its residual.
  const bool may_be_learnt = job.has_feedback || (entry.slot && job.is_vector());
  return !may_be_learnt && is_named_as_scale(entry.tensor.name) ? Magnitude::kScale
                                                                : Magnitude::kNone;
}

std::optional<uint64_t> fit_cap_with_magnitudes(Jobs jobs, uint64_t limit, uint64_t header_bytes,
                                                Effort effort, int threads) {
  const std::vector<TensorJob*> others = all_of(Magnitude::kNone, jobs);
  if (others.size() < jobs.size() && try_exact(jobs, limit, threads)) return std::nullopt;
  std::deque<Group> groups;
  for (const Magnitude magnitude : {Magnitude::kScale, Magnitude::kSecondMoment}) {
    std::vector<TensorJob*> found = all_of(magnitude, jobs);
    if (found.empty()) continue;
    Group& group = groups.emplace_back(std::move(found), threads);
    if (magnitude == Magnitude::kScale) continue;
    // Second moments are no reason to refuse a cap, nor to leave the others less than half of it.
    const uint64_t before = header_bytes + (groups.size() > 1 ? groups[0].cost() : 0);
    group.hold_to((limit - std::min(limit, before)) / (others.empty() ? 1 : 2));
  }
  const auto taken = [&] {
    uint64_t bytes = std::ranges::all_of(groups, &Group::is_exact) ? 0 : header_bytes;
    for (const Group& group : groups) bytes += group.cost();
    return bytes;
  };
  if (taken() > limit) return taken();

  // The groups take their shares of what is free, beside others of this weight.
  const auto share_out = [&](double weights) {
    for (const Group& group : groups) weights += group.weight();
    for (Group& group : groups) {
      const double own = group.weight();
      if (own == 0) continue;
      group.add_bytes(fraction_of(limit - taken() - cost_of(others), own / weights));
      weights = std::max(weights - own, 1.0);
    }
  };
  share_out(weight_of(others));
  fit_cap(others, limit - taken(), effort, threads);
  if (!others.empty() && leaves_bytes_unused(taken() + cost_of(others), limit)) share_out(0);
  return std::nullopt;
}

void fit_snr_with_magnitudes(Jobs jobs, double snr, Effort effort, int threads) {
  for (const Magnitude magnitude : {Magnitude::kScale, Magnitude::kSecondMoment}) {
    const std::vector<TensorJob*> found = all_of(magnitude, jobs);
    LogarithmicCoder(found, threads).code_above_snr(snr, [](Jobs /*coded*/) {});
  }
  fit_snr(all_of(Magnitude::kNone, jobs), snr, effort, threads);
}

void throw_too_small_for_magnitudes(uint64_t cap, uint64_t bare, uint64_t least, Jobs jobs) {
  const std::vector<TensorJob*> scales = all_of(Magnitude::kScale, jobs);
  const bool are_scales = values_in(scales) > values_in(all_of(Magnitude::kSecondMoment, jobs));
  const std::string bytes = std::to_string(least) + " bytes at the least precision";
  throw BudgetTooSmall(
      "a cap of " + std::to_string(cap) + " bytes is too small: " +
          (are_scales ? "scales such as " + quote(scales[0]->entry.tensor.name) + " take " + bytes
                      : "the optimizer's second moments take " + bytes +
                            " that training can resume from") +
          "; allow at least " + std::to_string(bare + least) + " bytes",
      bare + least);
}

}  // namespace shoestring
