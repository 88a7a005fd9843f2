// Where a call may be stopped, and where it may not.
#pragma once

#include "shoestring/interrupt.h"

namespace shoestring {

// Runs this thread's check, which may throw anything. `parallel_for` does so before each task.
void poll_interrupt();

// For a part of a call that must not be stopped.
class Uninterrupted : InterruptScope {
 public:
  Uninterrupted() : InterruptScope(nullptr) {}
};

}  // namespace shoestring
