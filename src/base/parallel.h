// Threads that live for one call, so that a process may fork between calls.
#pragma once

#include <cfenv>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "shoestring/tensor.h"

namespace shoestring {

// Runs `task(0)` to `task(count - 1)` on up to `threads` threads, each in the default
// floating-point mode. If tasks throw, the exception of the lowest index comes out. The calling
// thread may be interrupted before each of its tasks.
void parallel_for(size_t count, int threads, const std::function<void(size_t)>& task);

// Runs `make` for each index on threads, and hands the results to `take` in order, one call at a
// time, on any of those threads. Only a few results for each thread wait at once.
void parallel_in_order(size_t count, int threads, const std::function<Bytes(size_t)>& make,
                       const std::function<void(size_t, Bytes)>& take);

// How many of `threads` are worth starting for work on this many values.
int threads_for(uint64_t values, int threads);

// Throws Error unless `threads` is at least 1.
void check_threads(int threads);

// Rounds to nearest and keeps denormals while it lives. Frameworks can switch denormals off for a
// thread, which would change decoded bits.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  ~DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  std::fenv_t callers_{};
};

}  // namespace shoestring
