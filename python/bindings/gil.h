// Running the library's calls while other Python threads run.
#pragma once

#include <nanobind/nanobind.h>

#include "shoestring/interrupt.h"

namespace shoestring::python {

// Call once, with the GIL, as the module loads.
void listen_for_ctrl_c();

// Lets go of the GIL while it lives. On the main thread, Ctrl-C then stops the library's calls.
class ReleasedGil {
 public:
  ReleasedGil();
  ~ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

 private:
  InterruptScope interrupts_;
  PyThreadState* thread_;
};

// Takes the GIL back while it lives, for a callback.
class HeldGil {
 public:
  HeldGil();
  ~HeldGil();
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;

 private:
  PyGILState_STATE before_;
};

template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

}  // namespace shoestring::python
