#include "gil.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <csignal>

namespace shoestring::python {
namespace {

namespace nb = nanobind;
using Clock = std::chrono::steady_clock;

// Each look has to wait for the GIL, which a busy thread keeps for 5 ms.
constexpr std::chrono::milliseconds kBetweenLooks{100};

unsigned long main_thread = 0;
nb::handle signals;

// Python ends a daemon thread that asks for the GIL while the interpreter exits. It does so by
// unwinding the stack, which aborts the process at the first destructor. So the thread stays here.
template <class Take>
auto take_gil(const Take& take) {
  try {
    return take();
  } catch (...) {
    while (true) pause();
  }
}

// A handler of the user's own is left until the call has ended. It may well save the very object
// that the call has locked.
void raise_if_ctrl_c() {
  const HeldGil held;
  const nb::object usual = signals.attr("default_int_handler");
  if (!signals.attr("getsignal")(SIGINT).is(usual) || PyOS_InterruptOccurred() == 0) return;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw nb::python_error();
}

std::function<void()> interrupt_check() {
  if (PyThread_get_thread_ident() != main_thread) return nullptr;
  return [next = Clock::now() + kBetweenLooks]() mutable {
    if (Clock::now() < next) return;
    raise_if_ctrl_c();
    next = Clock::now() + kBetweenLooks;
  };
}

}  // namespace

void listen_for_ctrl_c() {
  // Unlike `signal`, it runs no bytecode, before which Python would run every pending handler.
  signals = nb::module_::import_("_signal").release();
  const nb::object thread = nb::module_::import_("threading").attr("main_thread")();
  main_thread = nb::cast<unsigned long>(thread.attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
}

ReleasedGil::ReleasedGil() : interrupts_(interrupt_check()), thread_(PyEval_SaveThread()) {}

ReleasedGil::~ReleasedGil() {
  take_gil([&] { PyEval_RestoreThread(thread_); });
}

HeldGil::HeldGil() : before_(take_gil(PyGILState_Ensure)) {}

HeldGil::~HeldGil() { PyGILState_Release(before_); }

}  // namespace shoestring::python
