#include "bindings.h"

NB_MODULE(_core, module) {
  namespace python = shoestring::python;
  // A Sender in a global is still alive when the interpreter exits, and is no leak.
  nanobind::set_leak_warnings(false);
  python::listen_for_ctrl_c();
  python::bind_errors(module);
  python::bind_tensors(module);
  python::bind_policy(module);
  python::bind_interop(module);
  python::bind_options(module);
  python::bind_packet(module);
  python::bind_sender(module);
  python::bind_aggregator(module);
  python::bind_summable(module);
  python::bind_numerics(module);
  python::bind_publisher(module);
  python::bind_subscriber(module);
  python::bind_all_reduce(module);
  python::bind_sync(module);
  python::bind_recompute(module);
  python::bind_placement(module);
  python::bind_checkpoint(module);
  python::bind_files(module);
}
