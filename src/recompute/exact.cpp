#include "recompute/exact.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "base/interrupt.h"

namespace shoestring::recompute {
namespace {

constexpr size_t kWidth = std::tuple_size_v<Lanes>;
constexpr size_t kGroup = std::tuple_size_v<LaneGroup>;

Lanes filled(float value) {
  Lanes lanes;
  lanes.fill(value);
  return lanes;
}

void forbid_below(size_t slots, size_t layer, Lanes& lanes) {
  if (slots > layer * kWidth) {
    std::fill_n(lanes.begin(), std::min(slots - (layer * kWidth), kWidth), kNever);
  }
}

}  // namespace

ExactTable::ExactTable(const Stages& stages, const Slots& slots)
    : stages_(stages), slots_(slots), layer_size_((stages.loss + 1) * (stages.loss + 2) / 2) {
  const size_t layers = (slots.count / kWidth) + 1;
  check_table_size(static_cast<double>(layers * kWidth) * static_cast<double>(layer_size_));
  memory_ = share_zeros(layers * layer_size_ * sizeof(Lanes));
  cells_ = reinterpret_cast<Lanes*>(memory_.get());

  // The slots that each way needs, in the order of the cells.
  std::vector<Needs> needs;
  needs.reserve(layer_size_);
  for (size_t s = 0; s <= stages.loss; ++s) {
    int64_t widest = 0;
    for (size_t t = s; t <= stages.loss; ++t) {
      needs.push_back(
          {slots.needed(stages.to_keep(s, t)), slots.needed(stages.to_split(t, widest))});
      widest = stages.widen(widest, s, t);
    }
  }
  AlignedVector<LaneGroup> rests(stages.loss + 1);
  for (size_t layer = 0; layer < layers; ++layer) {
    for (size_t t = 0; t <= stages.loss; t += kGroup) {
      poll_interrupt();
      fill_columns(layer, t, needs, rests);
    }
  }
}

Lanes ExactTable::with_less(size_t slots, size_t layer, size_t s, size_t t) const {
  const size_t down = slots / kWidth;
  if (down > layer) return filled(kNever);
  std::array<float, 2 * kWidth> both;
  std::ranges::copy(down == layer ? filled(kNever) : cell(layer - down - 1, s, t), both.begin());
  std::ranges::copy(cell(layer - down, s, t), both.begin() + kWidth);
  Lanes lanes;
  std::copy_n(&both[kWidth - (slots % kWidth)], kWidth, lanes.begin());
  return lanes;
}

// Several t at once share each load of a row. `rests[j]` has, for each of them, the time of the
// stages before j plus the cost of j to t, so that a split is one sum.
void ExactTable::fill_columns(size_t layer, size_t first, std::span<const Needs> needs,
                              std::span<LaneGroup> rests) {
  const size_t last = std::min(first + kGroup - 1, stages_.loss);
  for (size_t s = last + 1; s-- > 0;) {
    LaneGroup splits;
    splits.fill(filled(kNever));
    if (s < first) min_plus(&cell(layer, s, s), &rests[s + 1], first - s, splits);
    const size_t kept = slots_.needed(stages_.xbar[s + 1]);
    const size_t input = slots_.needed(stages_.x[s]);
    const float before = stages_.before[s];

    for (size_t t = std::max(s, first); t <= last; ++t) {
      Lanes& split = splits[t - first];
      for (size_t j = std::max(s, first) + 1; j <= t; ++j) {
        const Lanes left = cell(layer, s, j - 1);
        const Lanes right = rests[j][t - first];
        for (size_t i = 0; i < kWidth; ++i) split[i] = std::min(split[i], left[i] + right[i]);
      }
      Lanes best = s == t ? filled(0) : with_less(kept, layer, s + 1, t);
      forbid_below(needs[place(s, t)].to_keep, layer, best);
      forbid_below(needs[place(s, t)].to_split, layer, split);
      for (size_t i = 0; i < kWidth; ++i) best[i] = std::min(best[i], split[i] - before);
      cell(layer, s, t) = best;

      Lanes rest = with_less(input, layer, s, t);
      for (float& time : rest) time += before;
      rests[s][t - first] = rest;
    }
  }
}

float ExactTable::cost(size_t s, size_t t, int64_t bytes, bool is_hopeful) const {
  for (size_t slot = slots_.within(bytes); slot <= slots_.count; ++slot) {
    const float time = cell(slot / kWidth, s, t)[slot % kWidth];
    if (time < kNever || !is_hopeful) return time;
  }
  return static_cast<float>(t - s + 1);  // more than any plan takes
}

size_t ExactTable::choose(size_t s, size_t t, int64_t bytes, const LeastMemory& least) const {
  const bool can_split = stages_.to_split_from(s, t) <= bytes;
  size_t choice = s;
  float best = kNever;
  // Near the least budget, no way that truly fits may fit in whole slots.
  for (const bool is_hopeful : {false, true}) {
    if (least.can_keep(s, t, bytes)) best = cost(s + 1, t, bytes - stages_.xbar[s + 1], is_hopeful);
    for (size_t j = s + 1; j <= t && can_split && best > 0; ++j) {
      if (!least.can_split(s, j, t, bytes)) continue;
      const float time = stages_.before[j] - stages_.before[s] +
                         cost(j, t, bytes - stages_.x[j], is_hopeful) +
                         cost(s, j - 1, bytes, is_hopeful);
      if (time < best) std::tie(best, choice) = std::pair(time, j);
    }
    if (best < kNever) break;
  }
  return choice;
}

}  // namespace shoestring::recompute
