// The lock of an object whose calls take turns.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace shoestring {

// A mutex that knows about `fork`. A child has none of its parent's other threads, so a call that
// one of them was making never ends there, and may have left the object half changed.
class ForkSafeMutex {
 public:
  // Throws Error in such a child, which a plain mutex would hang.
  void lock();
  void unlock();

 private:
  struct alignas(uint64_t) Callers {
    int32_t process;
    uint32_t count;  // of the threads that hold the mutex or wait for it
  };

  std::atomic<Callers> callers_{};
  std::mutex mutex_;
};

}  // namespace shoestring
