#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/interrupt.h"
#include "shoestring/error.h"

namespace shoestring {

void parallel_for(size_t count, int threads, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  std::mutex failure_mutex;
  std::exception_ptr failure;
  size_t failed_index = count;

  const auto work = [&] {
    const DefaultFloatMode mode;
    for (size_t index = next++; index < count; index = next++) {
      try {
        poll_interrupt();
        task(index);
      } catch (...) {
        // Every lower index has started already, so the lowest failure is always seen.
        next = count;
        const std::scoped_lock lock(failure_mutex);
        if (index < failed_index) {
          failed_index = index;
          failure = std::current_exception();
        }
      }
    }
  };

  const size_t wanted = std::min(count, static_cast<size_t>(threads));
  std::vector<std::thread> workers;
  workers.reserve(wanted);
  while (workers.size() + 1 < wanted) {
    try {
      workers.emplace_back(work);
    } catch (const std::exception&) {
      break;  // The system has no more threads to give; those that run do all the work.
    }
  }
  work();
  for (std::thread& worker : workers) worker.join();
  if (failure) std::rethrow_exception(failure);
}

void parallel_in_order(size_t count, int threads, const std::function<Bytes(size_t)>& make,
                       const std::function<void(size_t, Bytes)>& take) {
  const size_t most_ahead = 8 * static_cast<size_t>(threads);
  std::mutex mutex;
  std::condition_variable progressed;
  std::map<size_t, Bytes> waiting;
  size_t started = 0;
  size_t taken = 0;
  bool has_failed = false;

  // An index is drawn only here, so that each one that is drawn is either finished or fails.
  const auto work = [&] {
    std::unique_lock lock(mutex);
    progressed.wait(lock, [&] { return has_failed || started < taken + most_ahead; });
    if (has_failed) return;
    const size_t index = started++;
    lock.unlock();
    Bytes made = make(index);
    lock.lock();
    waiting.emplace(index, std::move(made));
    // While one thread takes a result, no other finds it, and `taken` stays.
    while (auto next = waiting.extract(taken)) {
      lock.unlock();
      take(next.key(), std::move(next.mapped()));
      lock.lock();
      ++taken;
      progressed.notify_all();
    }
  };
  parallel_for(count, threads, [&](size_t /*turn*/) {
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(mutex);
      has_failed = true;
      progressed.notify_all();
      throw;
    }
  });
}

int threads_for(uint64_t values, int threads) {
  // Starting a thread takes about as long as coding this many values.
  constexpr uint64_t kValuesPerThread = 1 << 16;
  return static_cast<int>(
      std::clamp<uint64_t>(values / kValuesPerThread, 1, static_cast<uint64_t>(threads)));
}

void check_threads(int threads) {
  if (threads < 1) throw Error("threads must be at least 1, not " + std::to_string(threads));
}

DefaultFloatMode::DefaultFloatMode() {
  std::fegetenv(&callers_);
  std::fesetenv(FE_DFL_ENV);
}

DefaultFloatMode::~DefaultFloatMode() { std::fesetenv(&callers_); }

}  // namespace shoestring
