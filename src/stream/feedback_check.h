// Telling from a run of updates that error feedback is on where it must be off, or the reverse.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "budget/job.h"

namespace shoestring {

enum class FeedbackSetting : uint8_t { kOn, kOff, kOffByDefault };

// A model is computed either from the receiver's copy or from the model before it. In the first
// case it moves when a packet moves that copy, and what the packet missed is lost without feedback.
// In the second it does not, and feedback counts twice. This follows a sample of values from one
// packet to the next to see which holds. It has no effect on packets, and is not saved.
class FeedbackCheck {
 public:
  // The check once it has seen these jobs. Throws Error when several packets in a row have shown
  // that `feedback` is wrong and does harm. `kOff` is the caller's own word, and is never doubted.
  FeedbackCheck after(std::span<const TensorJob> jobs, FeedbackSetting feedback) const;

  struct Sample {
    double value;
    double base;
    double residual;
    double move = 0;   // of the value since the packet before
    double trend = 0;  // a running mean of the moves of the base
  };

 private:
  std::vector<Sample> samples_;
  uint64_t layout_ = 0;  // a hash of where they were taken
  int misuses_ = 0;      // packets that have shown misuse, since the last that showed right use
};

}  // namespace shoestring
