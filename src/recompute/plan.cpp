#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/interrupt.h"
#include "recompute/exact.h"
#include "recompute/fast.h"
#include "shoestring/error.h"
#include "shoestring/recompute.h"

namespace shoestring::recompute {
namespace {

constexpr size_t kMostExactStages = 500;
constexpr size_t kMostSlots = 1'000'000;

Mode mode_for(const Chain& chain, const PlanOptions& options) {
  if (options.slots < 1 || options.slots > kMostSlots) {
    throw Error("slots must be from 1 to " + std::to_string(kMostSlots));
  }
  if (options.mode != Mode::kAuto) return options.mode;
  return chain.stages() <= kMostExactStages ? Mode::kExact : Mode::kFast;
}

// Plans for any budget up to `most`, and fills each table when it is first needed.
class Planner {
 public:
  Planner(const Chain& chain, uint64_t most, const PlanOptions& options)
      : chain_(chain),
        stages_(chain),
        mode_(mode_for(chain, options)),
        roomy_(stages_.x[0] + stages_.to_keep_all(0, stages_.loss)),
        slots_(static_cast<int64_t>(std::min<uint64_t>(most, INT64_MAX / 2)),
               options.slots * (mode_ == Mode::kFast ? 4 : 1)) {}

  int64_t least_budget() { return stages_.x[0] + least().of(0, stages_.loss); }
  int64_t roomy_budget() const { return roomy_; }

  Plan plan(int64_t budget) {
    Schedule schedule = unfold(stages_, budget - stages_.x[0], chooser(budget));
    const Replay replay = simulate(chain_, schedule);
    if (std::cmp_greater(replay.peak, budget)) throw std::logic_error("a plan overruns its budget");
    const double plain = simulate(chain_, unfold(stages_, roomy_, keep)).time;
    const double overhead = plain > 0 ? std::max((replay.time / plain) - 1, 0.0) : 0;
    const auto unit = static_cast<uint64_t>(slots_.unit);
    return {std::move(schedule), replay.peak, replay.time, overhead, mode_, unit};
  }

 private:
  static size_t keep(size_t s, size_t /*t*/, int64_t /*bytes*/) { return s; }

  Chooser chooser(int64_t budget) {
    if (budget >= roomy_) return keep;
    if (mode_ == Mode::kFast) {
      const OnceTable& table = once_ ? *once_ : once_.emplace(stages_, slots_);
      if (table.has_plan(budget - stages_.x[0])) {
        return [&](size_t s, size_t t, int64_t bytes) { return table.choose(s, t, bytes); };
      }
    }
    if (const int64_t minimum = least_budget(); budget < minimum) {
      throw BudgetTooSmall("a budget of " + std::to_string(budget) + " bytes is too small: " +
                               "the least that works is " + std::to_string(minimum),
                           static_cast<uint64_t>(minimum));
    }
    if (mode_ == Mode::kFast) {
      return [&](size_t s, size_t t, int64_t bytes) {
        return choose_binomially(stages_, least(), s, t, bytes);
      };
    }
    const ExactTable& table = exact_ ? *exact_ : exact_.emplace(stages_, slots_);
    return [&](size_t s, size_t t, int64_t bytes) { return table.choose(s, t, bytes, least()); };
  }

  const LeastMemory& least() { return least_ ? *least_ : least_.emplace(stages_); }

  const Chain& chain_;
  Stages stages_;
  Mode mode_;
  int64_t roomy_;  // the budget with no recomputation
  Slots slots_;
  std::optional<LeastMemory> least_;
  std::optional<OnceTable> once_;
  std::optional<ExactTable> exact_;
};

}  // namespace

Plan plan(const Chain& chain, uint64_t budget, const PlanOptions& options) {
  return Planner(chain, budget, options)
      .plan(static_cast<int64_t>(std::min<uint64_t>(budget, INT64_MAX)));
}

std::vector<CurvePoint> tradeoff(const Chain& chain, const PlanOptions& options) {
  const int64_t roomy = Planner(chain, 0, options).roomy_budget();
  Planner planner(chain, static_cast<uint64_t>(roomy), options);
  const int64_t least = planner.least_budget();
  const auto steps = std::min<int64_t>(roomy - least, static_cast<int64_t>(options.slots));

  std::vector<CurvePoint> points;
  for (int64_t step = 0; step <= steps; ++step) {
    poll_interrupt();
    const int64_t range = roomy - least;
    const int64_t more = step == 0 ? 0 : (range / steps * step) + (range % steps * step / steps);
    const Plan found = planner.plan(least + more);
    points.push_back({found.peak, found.time});
  }
  std::ranges::sort(points, {}, [](const CurvePoint& p) { return std::pair(p.peak, p.time); });
  std::vector<CurvePoint> curve;
  for (const CurvePoint& point : points) {
    if (curve.empty() || point.time < curve.back().time) curve.push_back(point);
  }
  return curve;
}

}  // namespace shoestring::recompute
