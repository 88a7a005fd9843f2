// An adaptive code for numbers whose scale drifts. Their low bits, as many as the running mean
// suggests, go raw.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/range_coder.h"

namespace shoestring {

class RunningCode {
 public:
  static constexpr size_t kTracks = 16;

  // Each track has a mean of its own, and all share what is learned about the spread around it. An
  // unused track starts from the mean of the one before.
  void follow(size_t track) {
    const int64_t mean = tracks_[current_].mean;
    current_ = track;
    if (tracks_[track].seen == 0) tracks_[track].mean = mean;
  }

  void write(RangeEncoder& out, uint64_t value) {
    const int shift = raw_bits();
    out.number(model(), value >> shift);
    out.raw(value, shift);
    update(value);
  }

  // Refuses a number of more than `bits` bits, which is at most 63.
  uint64_t read(RangeDecoder& in, int bits) {
    const int shift = raw_bits();
    const uint64_t high = in.number(model(), ((uint64_t{1} << bits) - 1) >> shift);
    const uint64_t value = (high << shift) | in.raw(shift);
    update(value);
    return value;
  }

 private:
  static constexpr int kFractionBits = 8;
  static constexpr uint32_t kWindow = 16;
  static constexpr uint64_t kLargestGoal = uint64_t{1} << 50;

  struct Track {
    int64_t mean = 0;
    uint32_t seen = 0;
  };

  uint64_t mean() const { return static_cast<uint64_t>(tracks_[current_].mean); }
  int mean_bits() const { return static_cast<int>(std::bit_width(mean())); }
  int raw_bits() const { return std::max(mean_bits() - kFractionBits - 1, 0); }

  NumberModel& model() {
    const int bits = mean_bits();
    if (bits <= kFractionBits) return models_[static_cast<size_t>(std::max(bits - 5, 0))];
    return models_[4 + ((mean() >> (bits - 2)) & 1)];
  }

  void update(uint64_t value) {
    auto& [mean, seen] = tracks_[current_];
    auto goal = static_cast<int64_t>(std::min(value, kLargestGoal) << kFractionBits);
    if (seen > 0) goal = std::min(goal, 8 * (mean + (1 << kFractionBits)));  // Resist outliers.
    seen = std::min(seen + 1, kWindow);
    mean += (goal - mean) >> (std::bit_width(seen) - 1);
  }

  std::array<Track, kTracks> tracks_{};
  size_t current_ = 0;
  std::array<NumberModel, 6> models_;
};

}  // namespace shoestring
