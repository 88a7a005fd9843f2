// Stopping a long call.
#pragma once

#include <functional>

namespace shoestring {

// While this lives, calls on its thread run `check` between their pieces of work. If that throws,
// the call ends with the same exception and has changed no state. A call that has begun to change
// state runs to its end, as does `AllReduce::average`, on which other ranks wait.
//
// `check` runs often, so keep it cheap, and it must not call the library. An empty one hides any
// outer check.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<void()> check);
  ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

 private:
  std::function<void()> check_;
  const std::function<void()>* outer_;
};

}  // namespace shoestring
