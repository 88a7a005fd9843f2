// Plans in which some stages keep their dear results, and recompute only the cheap ones.
//
// A stage's cheap part frees more bytes for its time than the rest. So all stages give that up, the
// first ones first, before any is recomputed whole.
#include <algorithm>
#include <cmath>

#include "shoestring/error.h"
#include "shoestring/recompute.h"

namespace shoestring::recompute {
namespace {

constexpr size_t kMostStages = 200;  // The search takes the cube of their number.

// The first `whole` stages are checkpointed, and those up to `end` recomputed in part.
Plan plan_for(const Chain& chain, std::span<const std::optional<DearPart>> parts, size_t whole,
              size_t end) {
  Profile profile = chain.profile();
  Plan found{};
  for (size_t i = whole; i < end; ++i) {
    const std::optional<DearPart>& part = parts[i];
    const int64_t output = profile.x[i + 1];
    const int64_t dropped = profile.xbar[i + 1] - output;
    if (!part || part->bytes >= dropped) continue;
    found.partial.push_back(i);
    // What is dropped exists for a while in both passes, beside the part that is kept.
    profile.xbar[i + 1] = output + part->bytes;
    profile.btmp[i] = dropped + std::max(profile.btmp[i], profile.ftmp[i] + output);
    profile.ftmp[i] += dropped;
    profile.btime[i] += part->rest_time;
  }
  std::vector<Op> ops;
  const auto count = static_cast<uint32_t>(chain.stages());
  ops.reserve((3 * chain.stages()) + 1);
  for (uint32_t i = 0; i < count; ++i)
    ops.push_back({i < whole ? OpKind::kCheckpoint : OpKind::kKeep, i});
  ops.push_back({OpKind::kLoss});
  for (uint32_t i = count; i-- > 0;) {
    if (i < whole) ops.push_back({OpKind::kKeep, i});
    ops.push_back({OpKind::kBackward, i});
  }
  found.schedule = Schedule(std::move(ops));
  const Replay replay = simulate(Chain(std::move(profile)), found.schedule);
  found.peak = replay.peak;
  found.time = replay.time;
  return found;
}

}  // namespace

Plan plan_within_stages(const Chain& chain, std::span<const std::optional<DearPart>> parts,
                        uint64_t budget, const PlanOptions& options) {
  const size_t count = chain.stages();
  if (parts.size() != count) throw Error("there must be one dear part, or none, for each stage");
  for (const std::optional<DearPart>& part : parts) {
    if (part && (part->bytes < 0 || !std::isfinite(part->rest_time) || part->rest_time < 0))
      throw Error("a dear part's bytes and time must be finite and not negative");
  }
  Plan best = plan(chain, budget, options);
  const double least_time = best.time / (1 + best.overhead);
  if (best.overhead <= 0 || count > kMostStages) return best;

  for (size_t whole = 0; whole < count; ++whole) {
    // The last stages gain nothing by it, so not all need to be partial even where some are whole.
    for (size_t end = whole + 1; end <= count; ++end) {
      Plan found = plan_for(chain, parts, whole, end);
      if (found.time >= best.time) break;
      if (found.peak > budget) continue;
      found.overhead = (found.time / least_time) - 1;
      found.mode = best.mode;
      found.slot_bytes = 1;
      best = std::move(found);
      break;
    }
  }
  return best;
}

}  // namespace shoestring::recompute
