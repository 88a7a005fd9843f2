// The part of a call that changes state, which must run to its end once it has begun.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/interrupt.h"
#include "base/memory.h"
#include "base/parallel.h"

namespace shoestring {

// While this lives, the call cannot be interrupted, and its steps do not fail for lack of memory.
// It sets address space aside beforehand. If a step throws bad_alloc, it frees that and repeats the
// step on one thread. So a step that throws must have done nothing that is wrong to do twice.
class Commit {
 public:
  // `nbytes` bounds what the steps allocate on one thread. Throws bad_alloc.
  explicit Commit(uint64_t nbytes) : spare_(allocate<uint8_t>(nbytes)) {}

  template <class Step>
  void run(const Step& step) {
    for (int failures = 0;; ++failures) {
      try {
        step();
        return;
      } catch (const std::bad_alloc&) {
        if (!make_room(failures)) throw;
      }
    }
  }

  // How many of the wanted threads a step may use.
  int threads(int wanted) const { return spare_ ? wanted : 1; }

  // As `parallel_for`, where each task is a step.
  template <class Task>
  void for_each(size_t count, int threads, const Task& task) {
    std::vector<uint8_t> is_done;
    run([&] {
      is_done.resize(count);
      parallel_for(count, this->threads(threads), [&](size_t i) {
        if (is_done[i] == 0) task(i);
        is_done[i] = 1;
      });
    });
  }

 private:
  bool make_room(int failures);

  Buffer<uint8_t> spare_;
  Uninterrupted to_the_end_;
};

}  // namespace shoestring
