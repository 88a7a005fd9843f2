// A model as the planner of recomputation sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shoestring::recompute {

inline constexpr size_t kMaxStages = 4000;

// Stages 0 to n - 1 run in order, and stage n is the loss. Sizes are in bytes.
struct Profile {
  std::vector<double> ftime;  // n: of a stage's forward pass
  std::vector<double> btime;  // n + 1: of its backward pass
  std::vector<int64_t> x;     // n + 1: its input, and also that input's gradient
  std::vector<int64_t> xbar;  // n + 1: all that the stage before keeps, this input included
  std::vector<int64_t> ftmp;  // n: its forward scratch
  std::vector<int64_t> btmp;  // n + 1: its backward scratch, the gradient that it makes included
};

// A profile that has been checked.
class Chain {
 public:
  // Throws Error for lengths that do not fit, a negative or non-finite number, or an xbar below its
  // x. Throws Unsupported past kMaxStages, or for a size over 2^48.
  explicit Chain(Profile profile);

  size_t stages() const { return profile_.ftime.size(); }
  const Profile& profile() const { return profile_; }

 private:
  Profile profile_;
};

}  // namespace shoestring::recompute
