#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

// A planner keeps the GIL, which has the calls from several threads take turns.
void construct(SumPlanner* self, const Tensors& model, std::optional<uint64_t> max_words,
               const RoleNames& roles, bool is_private) {
  new (self) SumPlanner(model, {max_words, parse_roles(roles), is_private});
}

nb::bytes plan(SumPlanner& planner, size_t senders, uint32_t max_word) {
  return to_bytes(planner.plan(senders, max_word));
}

nb::tuple finish(SumPlanner& planner, const IndexArray& sum) {
  DecodedSum decoded = planner.finish({sum.data(), sum.size()});
  return nb::make_tuple(std::move(decoded.mean), decoded.senders, decoded.clipped);
}

nb::tuple summand_of(const nb::bytes& plan, const Tensors& update, double weight) {
  Summand summand =
      without_gil([&, bytes = view(plan)] { return make_summand(bytes, update, weight); });
  const nb::bytes words(summand.words.data(), summand.words.size() * sizeof(uint32_t));
  return nb::make_tuple(words, std::move(summand.unsent));
}

}  // namespace

void bind_summable(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<SumPlanner>(module, "SumPlanner")
      .def("__init__", construct, "model"_a, "max_words"_a.none(), "roles"_a, "is_private"_a)
      .def("plan", plan, "senders"_a, "max_word"_a)
      .def("finish", finish, "sum"_a)
      .def("observe", &SumPlanner::observe, "change"_a);
  module.attr("MAX_SUMMAND_WEIGHT") = kMaxSummandWeight;
  module.def("make_summand", summand_of, "plan"_a, "update"_a, "weight"_a);
}

}  // namespace shoestring::python
