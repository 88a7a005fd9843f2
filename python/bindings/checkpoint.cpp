#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"

namespace shoestring::python {
namespace {

void pack_pieces(const nb::callable& write, const nb::bytes& manifest, const Tensors& tensors,
                 const Tensors* base, const PackOptions& options, const nb::dict& extras) {
  const Extras converted = to_extras(extras);
  const PacketWriter writer = [&](ByteSpan piece, size_t done) {
    constexpr size_t kMostCopied = 4 << 20;
    const HeldGil held;
    for (size_t first = 0; first < piece.size(); first += kMostCopied) {
      write(to_bytes(piece.subspan(first, std::min(kMostCopied, piece.size() - first))), done);
    }
  };
  without_gil([&, bytes = view(manifest)] {
    pack_checkpoint(writer, bytes, tensors, base, options, converted);
  });
}

void construct(CheckpointReader* reader, const ByteArray& packet, const Tensors* base,
               const UnpackOptions& options) {
  without_gil([&] { new (reader) CheckpointReader(view(packet), base, options); });
}

nb::tuple layouts(const CheckpointReader& reader) {
  const Tensors tensors = reader.layouts();
  nb::list items;
  for (const Tensor& tensor : tensors.items) {
    items.append(nb::make_tuple(tensor.name, dtype_name(tensor.dtype), tensor.shape));
  }
  return nb::make_tuple(tensors.is_list, items);
}

Tensors read(const CheckpointReader& reader, size_t index) {
  return without_gil([&] { return Tensors{{reader.read(index)}}; });
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  using namespace nb::literals;
  module.def("pack_checkpoint", pack_pieces, "write"_a, "manifest"_a, "tensors"_a, "base"_a.none(),
             "options"_a, "extras"_a);
  nb::class_<CheckpointReader>(module, "CheckpointReader")
      .def("__init__", construct, "packet"_a.noconvert(), "base"_a.none(), "options"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("manifest", [](const CheckpointReader& reader) { return to_bytes(reader.manifest()); })
      .def("layouts", layouts)
      .def("read", read, "index"_a);
}

}  // namespace shoestring::python
