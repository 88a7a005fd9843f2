#include "base/commit.h"

#include <chrono>
#include <thread>

namespace shoestring {

// A step fails twice only if another thread has taken the spare memory, and that may give it back.
bool Commit::make_room(int failures) {
  constexpr int kMostFailures = 1000;
  spare_.reset();
  if (failures > 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return failures < kMostFailures;
}

}  // namespace shoestring
