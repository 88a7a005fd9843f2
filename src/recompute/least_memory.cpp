#include "recompute/least_memory.h"

#include "base/interrupt.h"

namespace shoestring::recompute {

LeastMemory::LeastMemory(const Stages& stages)
    : stages_(stages), table_((stages.loss + 1) * (stages.loss + 2) / 2) {
  // What a stage needs even with no gradient waiting.
  const auto alone = [&](size_t stage) { return stages.to_keep(stage, stages.loss); };
  std::vector<int64_t> widest(stages.loss + 1);
  for (size_t t = 0; t <= stages.loss; ++t) {
    poll_interrupt();
    int64_t hardest = 0;  // of the single stages after s, with their inputs
    for (size_t s = t + 1; s-- > 0;) {
      int64_t least = keeping(s, t);
      if (s < t) {
        widest[s] = stages.widen(widest[s], s, t - 1);
        hardest = std::max(hardest, stages.x[s + 1] + alone(s + 1));
        // No split can beat this, and in most chains the first one tried is as good.
        const int64_t bound = std::max({stages.to_split(t, widest[s]), hardest, alone(s)});
        for (size_t j = t; j > s && least > bound; --j) {
          least = std::min(least, std::max(bound, splitting(s, j, t)));
        }
      }
      table_[(t * (t + 1) / 2) + s] = least;
    }
  }
}

}  // namespace shoestring::recompute
