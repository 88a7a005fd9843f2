#include "base/fork_safe_mutex.h"

#include <unistd.h>

#include "shoestring/error.h"

namespace shoestring {

void ForkSafeMutex::lock() {
  const int32_t process = getpid();
  Callers seen = callers_.load();
  do {
    if (seen.count > 0 && seen.process != process) {
      throw Error(
          "another thread was using this object when the process forked, so the child cannot use "
          "it; fork between its calls, or make a new one in the child");
    }
  } while (!callers_.compare_exchange_weak(seen, {process, seen.count + 1}));
  mutex_.lock();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  Callers seen = callers_.load();
  while (!callers_.compare_exchange_weak(seen, {seen.process, seen.count - 1})) {
  }
}

}  // namespace shoestring
