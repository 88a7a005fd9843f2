#include "exchange/rank_search.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "base/parallel.h"
#include "exchange/approach.h"
#include "exchange/distortion.h"
#include "exchange/prospect.h"
#include "exchange/survey.h"

namespace shoestring {
namespace {

using Ranks = std::vector<size_t>;

size_t lines_in(const Draft& draft) { return draft.tiling.rows() + draft.tiling.columns(); }

// How many components to look for, given how many the bytes could buy. The bounds keep time linear
// in the number of values, and memory a fraction of it.
size_t most_rank(const Draft& draft, double affordable) {
  const Tiling& tiling = draft.tiling;
  const size_t short_side = std::min(tiling.rows(), tiling.columns());
  if (draft.entry.tensor.shape.size() < 2 || short_side < 2) return 0;
  const size_t wanted = std::max<size_t>(static_cast<size_t>(std::min(affordable, 256.0)), 32);
  if (!draft.update.hurried) return round_up(std::min({wanted, short_side, size_t{160}}), kPanel);

  const size_t cheap = tiling.values() / lines_in(draft) / 4;
  if (cheap < kPanel && tiling.values() > Tile::kMaxValues) return 0;
  return round_up(std::min({wanted, std::max<size_t>(cheap, 1), size_t{96}}), kPanel);
}

class RankSearch {
 public:
  RankSearch(Drafts drafts, uint64_t limit, std::optional<double> error, int threads)
      : drafts_(drafts),
        limit_(static_cast<double>(limit)),
        error_(error),
        threads_(threads_for(values_in(drafts), threads)),
        hurried_(drafts[0]->update.hurried),
        peak_(peak_of(drafts)),
        prospects_(drafts.size()) {
    double lines = 0;
    for (const Draft* draft : drafts) {
      lines += draft->entry.tensor.shape.size() < 2 ? 0 : static_cast<double>(lines_in(*draft));
    }
    const double affordable = (hurried_ ? 8 : 24) * limit_ / std::max(lines, 1.0);
    for_each_draft(drafts, threads, [&](size_t i, int own) {
      prospects_[i] =
          std::make_unique<Prospect>(*drafts[i], most_rank(*drafts[i], affordable), own);
    });
  }

  std::optional<Factoring> run() {
    if (std::ranges::none_of(prospects_, &Prospect::has_components)) return std::nullopt;
    // Forecasts start rough, and learn from real factors.
    for (int round = 0; round < (hurried_ ? 1 : 2); ++round) {
      const Ranks ranks = choose_ranks();
      if (std::ranges::max(ranks) == 0) return std::nullopt;
      encode(plans(solve(&ranks), &ranks));
      survey_remainders(drafts_, threads_);
      for (const auto& prospect : prospects_) prospect->learn_remainder();
    }

    const Ranks ranks = choose_ranks();
    if (std::ranges::max(ranks) == 0) return std::nullopt;
    std::vector<Plan> chosen;
    const double ceiling = error_.value_or(limit_);
    const bool fits = approach(
        {ceiling, ceiling * (hurried_ ? 0.012 : 0.005)}, range(),
        [&](double setting) { return spent(plans(setting, &ranks)); },
        [&](double setting) { return spent(chosen = encode(plans(setting, &ranks))); });
    if (!fits) return std::nullopt;
    std::vector<Draft*> with_tiles;
    for (size_t i = 0; i < chosen.size(); ++i) {
      if (std::isfinite(chosen[i].tiles.log_step)) with_tiles.push_back(drafts_[i]);
    }
    survey_remainders(with_tiles, threads_);

    Factoring factoring{{}, hurried_ && !error_ && is_clear_gain(chosen)};
    for (size_t i = 0; i < chosen.size(); ++i) {
      factoring.steps.push_back(prospects_[i]->unit() * std::exp2(chosen[i].tiles.log_step));
    }
    return factoring;
  }

 private:
  // What is spent rises with the setting: bytes with the fineness, or error with its opposite.
  Interval range() const {
    const double coarsest = -std::log2(peak_) - 12;
    constexpr double kOctaves = 100;
    return error_ ? Interval{-coarsest - 40, -coarsest} : Interval{coarsest, coarsest + kOctaves};
  }
  double spent(std::span<const Plan> plans) const { return error_ ? error(plans) : bytes(plans); }
  double left_to_improve(std::span<const Plan> plans) const {
    return error_ ? bytes(plans) : error(plans);
  }

  static double bytes(std::span<const Plan> plans) {
    double sum = 0;
    for (const Plan& plan : plans) sum += plan.bytes();
    return sum;
  }

  double error(std::span<const Plan> plans) const {
    double sum = 0;
    for (size_t i = 0; i < plans.size(); ++i) {
      sum += plans[i].error() * std::pow(prospects_[i]->unit() / peak_, 2);
    }
    return sum;
  }

  // With no `ranks`, each tensor picks its own.
  std::vector<Plan> plans(double setting, const Ranks* ranks) const {
    const double fineness = error_ ? -setting : setting;
    std::vector<Plan> plans(prospects_.size());
    for (size_t i = 0; i < plans.size(); ++i) {
      plans[i] = ranks ? prospects_[i]->plan(fineness, (*ranks)[i]) : prospects_[i]->plan(fineness);
    }
    return plans;
  }

  double solve(const Ranks* ranks, double share = 1) const {
    return invert([&](double setting) { return spent(plans(setting, ranks)); },
                  share * error_.value_or(limit_), range());
  }

  // Where one component is much of the packet, no price may fill it well. So the ranks of nearby
  // prices get a try too, with steps to suit them.
  Ranks choose_ranks() const {
    const double setting = solve(nullptr);
    const auto ranks_at = [&](double offset) {
      Ranks ranks;
      for (const Plan& plan : plans(setting + offset, nullptr)) ranks.push_back(plan.rank);
      return ranks;
    };
    if (hurried_) return ranks_at(0);
    Ranks best = ranks_at(0);
    Ranks last;
    double least = HUGE_VAL;
    for (const double offset : {-0.4, -0.15, -0.05, -0.01, 0.01, 0.05, 0.15, 0.4}) {
      const Ranks ranks = ranks_at(offset);
      if (ranks == std::exchange(last, ranks)) continue;
      const std::vector<Plan> found = plans(solve(&ranks), &ranks);
      if (spent(found) > 1.01 * error_.value_or(limit_) || left_to_improve(found) >= least)
        continue;
      least = left_to_improve(found);
      best = ranks;
    }
    return best;
  }

  // Returns the plans with their factors' true size.
  std::vector<Plan> encode(std::vector<Plan> plans) {
    parallel_for(plans.size(), threads_, [&](size_t i) {
      prospects_[i]->encode(plans[i]);
      plans[i].factor_bits = 8 * static_cast<double>(cost_of(*drafts_[i]));
    });
    return plans;
  }

  bool is_clear_gain(std::span<const Plan> chosen) const {
    const double margin = std::min(0.3, static_cast<double>(values_in(drafts_)) / 32 / limit_);
    const Ranks zeros(chosen.size());
    return error(chosen) < error(plans(solve(&zeros, 1 + margin), &zeros));
  }

  Drafts drafts_;
  double limit_;
  std::optional<double> error_;
  int threads_;
  bool hurried_;
  double peak_;
  std::vector<std::unique_ptr<Prospect>> prospects_;
};

}  // namespace

std::optional<Factoring> add_factors(Drafts drafts, uint64_t limit, std::optional<double> error,
                                     int threads) {
  constexpr uint64_t kSmallestFactors = 24;
  if (limit < kSmallestFactors) return std::nullopt;
  std::optional<Factoring> factoring = RankSearch(drafts, limit, error, threads).run();
  if (!factoring) clear(drafts);
  return factoring;
}

}  // namespace shoestring
