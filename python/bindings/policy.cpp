#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

Policy by_size(uint64_t threshold, const Policy& less, const Policy& greater_equal) {
  return BySize(threshold, less, greater_equal);
}

Policy by_role(const std::map<std::string, Policy>& names, const Policy& otherwise) {
  std::map<Role, Policy> roles;
  for (const auto& [name, policy] : names) roles[parse_role(name)] = policy;
  return ByRole(roles, otherwise);
}

template <class Rule, class Entry>
Policy by_entry(std::vector<Entry> entries, std::optional<Policy> otherwise) {
  return Rule(std::move(entries), std::move(otherwise));
}

Policy at_indices(const IndexArray& positions, std::string_view codec) {
  return Indices({positions.data(), positions.data() + positions.size()}, codec);
}

std::pair<std::string, double> choose(const Policy& policy, std::string name, Shape shape,
                                      const std::string& dtype,
                                      const std::optional<std::string>& role,
                                      std::optional<size_t> position) {
  const std::optional<DType> type = find_dtype(dtype);
  if (!type) throw Unsupported("the dtype " + dtype + " cannot be packed");
  const Choice choice =
      policy.choose({std::move(name), *type, std::move(shape)},
                    role ? std::optional(parse_role(*role)) : std::nullopt, position);
  return {choice.recipe, choice.ratio};
}

uint64_t estimate(const Policy& policy, const Tensors& tensors, BaseArgument base,
                  const RoleNames& roles) {
  return without_gil([&] { return policy.estimate(tensors, to_base(base), parse_roles(roles)); });
}

}  // namespace

void bind_policy(nb::module_& module) {
  using namespace nb::literals;
  module.def("codec_names", codec_names);
  nb::class_<Policy>(module, "Policy")
      .def(nb::init<std::string_view>(), "recipe"_a)
      .def_static("by_size", by_size, "threshold"_a, "less"_a, "greater_equal"_a)
      .def_static("by_role", by_role, "roles"_a, "otherwise"_a)
      .def_static("by_name", by_entry<ByName, std::pair<std::string, Policy>>, "names"_a,
                  "otherwise"_a.none())
      .def_static("by_position", by_entry<ByPosition, Policy>, "policies"_a, "otherwise"_a.none())
      .def_static("at_indices", at_indices, "positions"_a, "codec"_a)
      .def("choose", choose, "name"_a, "shape"_a, "dtype"_a, "role"_a.none(), "position"_a.none())
      .def("estimate", estimate, "tensors"_a, "base"_a.none(), "roles"_a);
}

}  // namespace shoestring::python
