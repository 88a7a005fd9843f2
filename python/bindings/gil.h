// Running the library's calls while other Python threads run.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>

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

// For a call that changes state. A Ctrl-C that comes too late to stop it would be raised as it
// returns, and its result would be lost. While this lives, one is held back instead, and comes
// again a moment later or with the next such call.
class PostponedCtrlC {
 public:
  PostponedCtrlC();
  ~PostponedCtrlC();
  PostponedCtrlC(const PostponedCtrlC&) = delete;
  PostponedCtrlC& operator=(const PostponedCtrlC&) = delete;

 private:
  bool is_watching_;
  int exceptions_ = std::uncaught_exceptions();
};

// Has Ctrl-C come again as it does after one of those.
void postpone_ctrl_c();

template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

}  // namespace shoestring::python
