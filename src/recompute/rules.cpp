#include "recompute/rules.h"

#include <cmath>
#include <numeric>

#include "shoestring/error.h"

namespace shoestring::recompute {

Stages::Stages(const Chain& chain) : Profile(chain.profile()), loss(chain.stages()) {
  ftime.push_back(0);
  ftmp.push_back(0);
  x.push_back(0);
  xbar.push_back(0);
  // A power of two, so that whole times stay exact.
  int exponent = 0;
  std::frexp(std::accumulate(ftime.begin(), ftime.end(), 0.0), &exponent);
  double sum = 0;
  for (const double time : ftime) {
    before.push_back(static_cast<float>(std::ldexp(sum, -exponent)));
    sum += time;
  }
}

int64_t Stages::to_split_from(size_t s, size_t t) const {
  int64_t widest = 0;
  for (size_t stage = s; stage < t; ++stage) widest = widen(widest, s, stage);
  return to_split(t, widest);
}

int64_t Stages::to_keep_all(size_t s, size_t t) const {
  int64_t kept = 0;
  int64_t most = 0;
  for (size_t stage = s; stage <= t; ++stage) {
    most = std::max(most, kept + to_keep(stage, t));
    kept += xbar[stage + 1];
  }
  return most;
}

Slots::Slots(int64_t budget, size_t wanted)
    : unit(std::max<int64_t>(budget / static_cast<int64_t>(wanted), 1)) {
  if (static_cast<size_t>(budget / unit) > wanted + (wanted / 4)) ++unit;
  // A few spare ones tell what a plan costs that fits only before its sizes are rounded.
  count = static_cast<size_t>(budget / unit) + 10;
}

Schedule unfold(const Stages& stages, int64_t bytes, const Chooser& choose) {
  struct Task {
    size_t s;
    size_t t;
    int64_t bytes;  // negative for B_s alone
  };
  std::vector<Op> ops;
  const auto emit = [&](OpKind kind, size_t stage) {
    ops.push_back({kind, static_cast<uint32_t>(stage)});
  };
  for (std::vector<Task> tasks = {{0, stages.loss, bytes}}; !tasks.empty();) {
    const auto [s, t, room] = tasks.back();
    tasks.pop_back();
    if (room < 0) {
      emit(OpKind::kBackward, s);
    } else if (s == stages.loss) {
      emit(OpKind::kLoss, 0);
    } else if (const size_t j = s == t ? s : choose(s, t, room); j == s) {
      emit(OpKind::kKeep, s);
      tasks.push_back({s, s, -1});
      if (s < t) tasks.push_back({s + 1, t, room - stages.xbar[s + 1]});
    } else {
      emit(OpKind::kCheckpoint, s);
      for (size_t stage = s + 1; stage < j; ++stage) emit(OpKind::kDrop, stage);
      tasks.push_back({s, j - 1, room});
      tasks.push_back({j, t, room - stages.x[j]});
    }
  }
  return Schedule(std::move(ops));
}

void check_table_size(double floats) {
  if (floats * sizeof(float) > 0x1p31) {
    throw Unsupported("the planner's table would pass 2 GiB; take fewer slots, or the fast mode");
  }
}

}  // namespace shoestring::recompute
