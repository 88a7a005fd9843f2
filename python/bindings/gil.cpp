#include "gil.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

namespace shoestring::python {
namespace {

namespace nb = nanobind;
using Clock = std::chrono::steady_clock;

// Each look has to wait for the GIL, which a busy thread keeps for 5 ms.
constexpr std::chrono::milliseconds kBetweenLooks{100};

// Long enough for a caller to take its result.
constexpr std::chrono::milliseconds kPostponement{10};

unsigned long main_thread = 0;
nb::handle signals;
std::atomic<bool> is_ctrl_c_owed = false;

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
bool has_usual_handler() {
  return signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"));
}

[[noreturn]] void raise_ctrl_c() {
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw nb::python_error();
}

void raise_if_ctrl_c() {
  const HeldGil held;
  if (has_usual_handler() && PyOS_InterruptOccurred() != 0) raise_ctrl_c();
}

bool is_main_thread() { return PyThread_get_thread_ident() == main_thread; }

std::function<void()> interrupt_check() {
  if (!is_main_thread()) return nullptr;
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
  pthread_atfork(nullptr, nullptr, [] {
    main_thread = PyThread_get_thread_ident();
    is_ctrl_c_owed = false;
  });
}

// It is a real signal again, so that it also ends a wait.
void postpone_ctrl_c() {
  is_ctrl_c_owed = true;
  try {
    std::thread([caller = pthread_self()] {
      std::this_thread::sleep_for(kPostponement);
      if (is_ctrl_c_owed.exchange(false)) pthread_kill(caller, SIGINT);
    }).detach();
  } catch (const std::exception&) {
    if (is_ctrl_c_owed.exchange(false)) PyErr_SetInterrupt();
  }
}

PostponedCtrlC::PostponedCtrlC() : is_watching_(is_main_thread() && has_usual_handler()) {
  if (is_watching_ && is_ctrl_c_owed.exchange(false)) raise_ctrl_c();
}

PostponedCtrlC::~PostponedCtrlC() {
  if (is_watching_ && std::uncaught_exceptions() == exceptions_ && PyOS_InterruptOccurred() != 0)
    postpone_ctrl_c();
}

ReleasedGil::ReleasedGil() : interrupts_(interrupt_check()), thread_(PyEval_SaveThread()) {}

ReleasedGil::~ReleasedGil() {
  take_gil([&] { PyEval_RestoreThread(thread_); });
}

HeldGil::HeldGil() : before_(take_gil(PyGILState_Ensure)) {}

HeldGil::~HeldGil() { PyGILState_Release(before_); }

}  // namespace shoestring::python
