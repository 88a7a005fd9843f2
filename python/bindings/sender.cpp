#include "bindings.h"

namespace shoestring::python {
namespace {

nb::bytes pack_tensors(Sender& sender, const Tensors& tensors, BaseArgument base,
                       const nb::dict& extras) {
  const Extras converted = to_extras(extras);
  return collect_packet([&](const PacketAllocator& allocate) {
    sender.pack_into(allocate, tensors, to_base(base), converted);
  });
}

void reclaim(Sender& sender, const nb::bytes& packet) {
  without_gil([&, bytes = view(packet)] { sender.reclaim(bytes); });
}

nb::bytes pack_sums(const Tensors& sums, const PackOptions& options) {
  return to_bytes(without_gil([&] { return pack_and_subtract(sums, options); }));
}

nb::bytes save(const Sender& sender) {
  return to_bytes(without_gil([&] { return sender.save(); }));
}

Sender load(const nb::bytes& saved, int threads) {
  return without_gil([&, bytes = view(saved)] { return Sender::load(bytes, threads); });
}

}  // namespace

void bind_sender(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Sender>(module, "Sender")
      .def(nb::init<const PackOptions&>(), "options"_a)
      .def("pack", pack_tensors, "tensors"_a, "base"_a.none(), "extras"_a,
           nb::call_guard<PostponedCtrlC>())
      .def("reclaim", reclaim, "packet"_a, nb::call_guard<PostponedCtrlC>())
      .def("set_options", &Sender::set_options, "options"_a, nb::call_guard<ReleasedGil>())
      .def("error", &Sender::error, nb::call_guard<ReleasedGil>())
      .def("residuals", &Sender::residuals, nb::call_guard<ReleasedGil>())
      .def("save", save)
      .def_static("load", load, "saved"_a, "threads"_a);
  module.def("pack_and_subtract", pack_sums, "sums"_a, "options"_a);
}

}  // namespace shoestring::python
