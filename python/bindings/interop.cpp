#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

// Tensors cross as lists of one.
nb::bytes write_message(const Tensors& tensor, std::string_view codec, bool requires_grad,
                        bool widen_bfloat16) {
  const Bytes message = without_gil(
      [&] { return to_hivemind(tensor.items.at(0), codec, {requires_grad, widen_bfloat16}); });
  return nb::bytes(message.data(), message.size());
}

Tensors read_message(const nb::bytes& message) {
  return without_gil(
      [bytes = view(message)] { return Tensors{{from_hivemind(bytes)}, /*is_list=*/true}; });
}

nb::tuple write_golomb(const std::vector<uint64_t>& indices, double dropped) {
  const GolombStream stream = to_golomb(indices, dropped);
  return nb::make_tuple(nb::bytes(stream.bytes.data(), stream.bytes.size()), stream.bits,
                        stream.shift);
}

std::vector<uint64_t> read_golomb(const nb::bytes& stream, size_t count, double dropped) {
  return from_golomb(view(stream), count, dropped);
}

}  // namespace

void bind_interop(nb::module_& module) {
  using namespace nb::literals;
  module.def("to_hivemind", write_message, "tensor"_a, "codec"_a, "requires_grad"_a = false,
             "widen_bfloat16"_a = true);
  module.def("from_hivemind", read_message, "message"_a);
  module.def("to_golomb", write_golomb, "indices"_a, "dropped"_a);
  module.def("from_golomb", read_golomb, "stream"_a, "count"_a, "dropped"_a);
}

}  // namespace shoestring::python
