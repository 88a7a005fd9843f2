#include "base/interrupt.h"

#include <utility>

namespace shoestring {
namespace {

thread_local const std::function<void()>* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost, &check_)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

void poll_interrupt() {
  if (innermost != nullptr && *innermost) (*innermost)();
}

}  // namespace shoestring
