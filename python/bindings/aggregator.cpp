#include <nanobind/stl/string_view.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

void construct(Aggregator* self, BaseArgument base, std::string_view divisor,
               const UnpackOptions& options) {
  without_gil([&] { new (self) Aggregator(to_base(base), parse_divisor(divisor), options); });
}

void add(Aggregator& aggregator, const nb::bytes& packet, double weight) {
  without_gil([&, bytes = view(packet)] { aggregator.add(bytes, weight); });
}

}  // namespace

void bind_aggregator(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Aggregator>(module, "Aggregator")
      .def("__init__", construct, "base"_a.none(), "divisor"_a, "options"_a)
      .def("add", add, "packet"_a, "weight"_a, nb::call_guard<PostponedCtrlC>())
      .def("extras",
           [](const Aggregator& self) {
             return from_extras(without_gil([&] { return self.extras(); }));
           })
      .def("finish", &Aggregator::finish, nb::call_guard<ReleasedGil>());
}

}  // namespace shoestring::python
