#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

Tensors average_all(const Tensors& tensors, const std::vector<double>& weights) {
  return {{average(tensors.items, weights)}, /*is_list=*/true};
}

std::vector<std::string_view> default_role_names(const Tensors& tensors) {
  std::vector<std::string_view> names;
  for (const Role role : default_roles(tensors)) names.push_back(role_name(role));
  return names;
}

}  // namespace

void bind_numerics(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<ReleasedGil> unlocked;
  module.def("distance", distance, "tensors"_a, "others"_a.none(), "threads"_a, unlocked);
  module.def("average", average_all, "tensors"_a, "weights"_a, unlocked);
  module.def("default_roles", default_role_names, "tensors"_a);
}

}  // namespace shoestring::python
