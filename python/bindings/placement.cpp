#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <new>

#include "bindings.h"

namespace shoestring::python {
namespace {

using placement::Blocking;

void construct(Blocking* self, uint64_t limit, size_t min_axes, bool from_first, bool even) {
  new (self) Blocking{limit, min_axes, from_first, even};
}

DType dtype_named(const std::string& name) {
  if (const auto dtype = find_dtype(name)) return *dtype;
  throw Error("unknown dtype '" + name + "'");
}

nb::tuple to_tuple(const placement::Load& load) {
  return nb::make_tuple(load.bytes, load.work, load.state);
}

nb::list cut(const Shape& shape, const Blocking& blocking) {
  nb::list blocks;
  for (const auto& block : placement::cut(shape, blocking)) {
    blocks.append(nb::make_tuple(block.offsets, block.shape));
  }
  return blocks;
}

nb::tuple place(const std::vector<std::pair<Shape, uint64_t>>& shapes, size_t ranks,
                const Blocking& blocking, std::string_view method, const std::string& dtype,
                std::optional<uint64_t> budget, bool all_sides, std::optional<uint64_t> width,
                bool is_compact) {
  std::vector<placement::Parameter> parameters;
  parameters.reserve(shapes.size());
  for (const auto& [shape, copies] : shapes) parameters.push_back({shape, copies});
  const placement::PlaceOptions options{
      blocking,  placement::parse_method(method), dtype_named(dtype), budget, all_sides, width,
      is_compact};
  const auto found = without_gil([&] { return placement::place(parameters, ranks, options); });
  nb::list blocks;
  nb::list sides;
  for (const auto& block : found.blocks) {
    blocks.append(nb::make_tuple(block.parameter, block.offsets, block.shape, block.owner));
    sides.append(nb::tuple(nb::cast(block.sides)));
  }
  nb::list loads;
  for (const auto& load : found.loads) loads.append(to_tuple(load));
  return nb::make_tuple(found.limit, found.merged, blocks, loads, to_tuple(found.bound), sides,
                        found.width, found.is_compact);
}

std::vector<size_t> assign(const std::vector<uint64_t>& costs, size_t ranks,
                           std::string_view method) {
  const placement::Method parsed = placement::parse_method(method);
  return without_gil([&] { return placement::assign(costs, ranks, parsed); });
}

}  // namespace

void bind_placement(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Blocking>(module, "Blocking").def("__init__", construct);
  module.def("merge_axes", placement::merge_axes);
  module.def("cut", cut);
  module.def("ranges_of", placement::ranges_of);
  module.def("aligned_slots", placement::aligned_slots);
  module.def("selected", placement::selected);
  module.def("element_bytes",
             [](const std::string& name) { return placement::element_bytes(dtype_named(name)); });
  module.def("place", place, "shapes"_a, "ranks"_a, "blocking"_a, "method"_a, "dtype"_a,
             "budget"_a.none(), "all_sides"_a, "width"_a.none(), "is_compact"_a);
  module.def("assign", assign);
}

}  // namespace shoestring::python
