#include <nanobind/operators.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

void construct(PackOptions* self, std::optional<uint64_t> max_bytes, std::optional<double> ratio,
               std::optional<double> bits, std::optional<double> snr, std::string_view effort,
               const RoleNames& roles, const Policy& policy, int threads) {
  PackOptions options{max_bytes,          ratio,  bits,   snr, parse_effort(effort),
                      parse_roles(roles), policy, threads};
  check_options(options);
  new (self) PackOptions(std::move(options));
}

}  // namespace

Roles parse_roles(const RoleNames& names) {
  if (const auto* name = std::get_if<std::string>(&names)) return parse_role(*name);
  std::map<std::string, Role> roles;
  for (const auto& [tensor, name] : std::get<1>(names)) roles[tensor] = parse_role(name);
  return roles;
}

void bind_options(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<PackOptions>(module, "PackOptions")
      .def("__init__", construct, "max_bytes"_a.none(), "ratio"_a.none(), "bits"_a.none(),
           "snr"_a.none(), "effort"_a, "roles"_a, "policy"_a, "threads"_a);
  nb::class_<Budget>(module, "Budget")
      .def(nb::init<const PackOptions&>(), "options"_a)
      .def_prop_ro("is_set", &Budget::is_set)
      .def_prop_ro("max_bytes", &Budget::max_bytes)
      .def_prop_ro("ratio", &Budget::ratio)
      .def(nb::self == nb::self)  // NOLINT(misc-redundant-expression): this binds the operator
      .def("__hash__",
           [](const Budget& budget) {
             return nb::hash(nb::make_tuple(budget.max_bytes(), budget.ratio()));
           })
      .def("cap", nb::overload_cast<double, double>(&Budget::cap, nb::const_), "nbytes"_a,
           "elements"_a = 0);
  module.def("least_useful_cap", least_useful_cap, "tensors"_a, "values"_a);
  nb::class_<UnpackOptions>(module, "UnpackOptions")
      .def(nb::init<>())
      .def_rw("max_decoded_bytes", &UnpackOptions::max_decoded_bytes)
      .def_rw("threads", &UnpackOptions::threads);
}

}  // namespace shoestring::python
