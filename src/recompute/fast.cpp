#include "recompute/fast.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "base/interrupt.h"

namespace shoestring::recompute {

template <class Take>
void OnceTable::for_each_split(size_t s, int64_t most, const Take& take) const {
  int64_t kept = 0;
  int64_t forward = 0;  // the peak of s to j - 1 without the gradient that waits for them
  int64_t widest = 0;
  int64_t bytes = 0;
  for (size_t j = s + 1; j <= stages_.loss; ++j) {
    kept += stages_.xbar[j];
    forward = std::max(forward, kept + stages_.ftmp[j - 1]);
    widest = stages_.widen(widest, s, j - 1);
    bytes = std::max({bytes, widest, stages_.x[j] + std::max(forward, kept + stages_.btmp[j - 1])});
    if (bytes > most) return;
    take(j, bytes);
  }
}

OnceTable::OnceTable(const Stages& stages, const Slots& slots) : stages_(stages), slots_(slots) {
  const size_t height = stages.loss + 1;
  check_table_size(1.5 * static_cast<double>(height) * static_cast<double>(slots.count + 1));
  costs_.resize((slots.count + 1) * height);

  // For each number of slots and s, the last j that becomes possible with just so many.
  std::vector<uint16_t> opened(costs_.size());
  struct Needs {
    size_t to_keep;
    size_t kept;
    size_t input;
    size_t reach;  // the last j that is possible so far
  };
  std::vector<Needs> needs;
  for (size_t s = 0; s < height; ++s) {
    needs.push_back({slots.needed(stages.to_keep(s, stages.loss)), slots.needed(stages.xbar[s + 1]),
                     slots.needed(stages.x[s]), s});
    for_each_split(s, slots.unit * static_cast<int64_t>(slots.count), [&](size_t j, int64_t bytes) {
      opened[(slots.needed(bytes) * height) + s] = static_cast<uint16_t>(j);
    });
  }

  // As s falls so does its reach, so the best split is the minimum over a sliding window.
  std::vector<std::pair<size_t, float>> window(height);
  for (size_t slot = 0; slot <= slots.count; ++slot) {
    poll_interrupt();
    const auto with_less = [&](size_t taken, size_t s) {
      return taken > slot ? kNever : costs_[((slot - taken) * height) + s];
    };
    size_t oldest = 0;
    size_t end = 0;
    for (size_t s = height; s-- > 0;) {
      Needs& own = needs[s];
      own.reach = std::max<size_t>(own.reach, opened[(slot * height) + s]);
      while (oldest < end && window[oldest].first > own.reach) ++oldest;
      float best = kNever;
      if (slot >= own.to_keep) best = s == stages.loss ? 0 : with_less(own.kept, s + 1);
      if (oldest < end) best = std::min(best, window[oldest].second - stages.before[s]);
      costs_[(slot * height) + s] = best;

      const float rest = stages.before[s] + with_less(own.input, s);
      while (oldest < end && window[end - 1].second >= rest) --end;
      window[end++] = {s, rest};
    }
  }
}

size_t OnceTable::choose(size_t s, size_t t, int64_t bytes) const {
  if (t < stages_.loss) return s;  // This is a recomputation already.
  size_t choice = s;
  float best = stages_.to_keep(s, t) <= bytes ? cost(s + 1, bytes - stages_.xbar[s + 1]) : kNever;
  for_each_split(s, bytes, [&](size_t j, int64_t /*needed*/) {
    const float time = stages_.before[j] - stages_.before[s] + cost(j, bytes - stages_.x[j]);
    if (time < best) std::tie(best, choice) = std::pair(time, j);
  });
  return choice;
}

size_t choose_binomially(const Stages& stages, const LeastMemory& least, size_t s, size_t t,
                         int64_t bytes) {
  if (stages.to_keep_all(s, t) <= bytes || stages.to_split_from(s, t) > bytes) return s;
  const auto length = static_cast<double>(t - s + 1);
  double mean_input = 1;
  for (size_t j = s + 1; j <= t; ++j) mean_input += static_cast<double>(stages.x[j]) / (length - 1);
  const double checkpoints = 1 + (static_cast<double>(bytes - least.of(s, t)) / mean_input);

  // With c checkpoints and r passes, (c + r choose r) stages can be done.
  double passes = 0;
  double covered = 1;
  while (covered < length) {
    ++passes;
    covered *= (checkpoints + passes) / passes;
  }
  const double ideal = static_cast<double>(s) + (length * passes / (checkpoints + passes));
  const auto miss = [&](size_t j) { return std::abs(static_cast<double>(j) - ideal); };
  size_t choice = s;
  for (size_t j = s + 1; j <= t; ++j) {
    if ((choice == s || miss(j) < miss(choice)) && least.can_split(s, j, t, bytes)) choice = j;
  }
  return choice;
}

}  // namespace shoestring::recompute
