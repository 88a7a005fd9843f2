#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

nb::bytes pack_tensors(const Tensors& tensors, BaseArgument base, const PackOptions& options,
                       const nb::dict& extras) {
  const Extras converted = to_extras(extras);
  return collect_packet([&](const PacketAllocator& allocate) {
    pack_into(allocate, tensors, to_base(base), options, converted);
  });
}

Tensors unpack_bytes(const nb::bytes& packet, BaseArgument base, const UnpackOptions& options) {
  return without_gil([&, bytes = view(packet)] { return unpack(bytes, to_base(base), options); });
}

nb::tuple apply_bytes(const nb::bytes& packet, const Tensors& tensors, int threads) {
  Applied applied =
      without_gil([&, bytes = view(packet)] { return apply(bytes, tensors, threads); });
  return nb::make_tuple(applied.changed, std::move(applied.extra_state));
}

nb::tuple inspect_bytes(const nb::bytes& packet, BaseArgument base, int threads) {
  return from_info(
      without_gil([&, bytes = view(packet)] { return inspect(bytes, to_base(base), threads); }));
}

}  // namespace

nb::tuple from_info(const PacketInfo& info) {
  nb::list entries;
  for (const EntryInfo& entry : info.entries) {
    const auto dtype = entry.dtype ? std::optional(dtype_name(*entry.dtype)) : std::nullopt;
    entries.append(nb::make_tuple(entry.name, dtype, entry.shape, role_name(entry.role),
                                  entry.codec, entry.nbytes));
  }
  return nb::make_tuple(info.nbytes, info.base_fingerprint, from_extras(info.extras), entries,
                        info.result_fingerprint);
}

nb::bytes collect_packet(const std::function<void(const PacketAllocator&)>& write) {
  nb::object packet;
  without_gil([&] {
    write([&](size_t nbytes) {
      const HeldGil held;
      packet = nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(nbytes)));
      if (!packet.is_valid()) throw nb::python_error();
      return std::span(reinterpret_cast<uint8_t*>(PyBytes_AsString(packet.ptr())), nbytes);
    });
  });
  return nb::borrow<nb::bytes>(packet);
}

void bind_packet(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Base>(module, "Base")
      .def(nb::init<const Tensors&, int>(), "tensors"_a, "threads"_a, nb::call_guard<ReleasedGil>())
      .def("tensors", &Base::tensors, nb::rv_policy::copy)
      .def("fingerprint", &Base::fingerprint);
  module.def("pack", pack_tensors, "tensors"_a, "base"_a.none(), "options"_a, "extras"_a);
  module.def("unpack", unpack_bytes, "packet"_a, "base"_a.none(), "options"_a);
  module.def("apply", apply_bytes, "packet"_a, "tensors"_a, "threads"_a,
             nb::call_guard<PostponedCtrlC>());
  module.def("postpone_ctrl_c", postpone_ctrl_c);
  module.def("inspect", inspect_bytes, "packet"_a, "base"_a.none(), "threads"_a);
  module.def("fingerprint", fingerprint, "tensors"_a, "threads"_a, nb::call_guard<ReleasedGil>());
}

}  // namespace shoestring::python
