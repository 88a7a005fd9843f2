#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

void follow(Subscriber& subscriber, const RouteArgument& route, const Followed& followed) {
  without_gil([&] { subscriber.follow(view(route), followed); });
}

Tensors changes(const Subscriber& subscriber, const std::string& name) {
  return {{subscriber.changes(name)}};
}

void prepare(InPlaceSubscriber& subscriber, const Tensors& model, const RouteArgument& route,
             const Followed& followed) {
  without_gil([&] { subscriber.prepare(model, view(route), followed); });
}

void apply_prepared(InPlaceSubscriber& subscriber, const Tensors& model) {
  without_gil([&] { subscriber.apply(model); });
}

using HopFields = std::tuple<std::optional<uint64_t>, uint64_t, uint64_t, bool>;

std::vector<Hop> to_hops(const std::vector<HopFields>& fields) {
  std::vector<Hop> hops;
  hops.reserve(fields.size());
  for (const auto& [base, result, nbytes, is_at_hand] : fields)
    hops.push_back({base, result, nbytes, is_at_hand});
  return hops;
}

}  // namespace

void bind_subscriber(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<ReleasedGil> unlocked;
  module.def(
      "choose_route",
      [](const std::vector<HopFields>& hops, std::optional<uint64_t> held, uint64_t goal,
         double speed) { return choose_route(to_hops(hops), held, goal, speed); },
      "hops"_a, "held"_a.none(), "goal"_a, "bytes_per_second"_a);
  module.def(
      "outweighs_full_copy",
      [](const std::vector<HopFields>& route, double speed) {
        return outweighs_full_copy(to_hops(route), speed);
      },
      "route"_a, "bytes_per_second"_a);
  nb::class_<Subscriber>(module, "Subscriber")
      .def(nb::init<const UnpackOptions&>(), "options"_a)
      .def("fingerprint", &Subscriber::fingerprint)
      .def("follow", follow, "route"_a.noconvert(), "followed"_a.none())
      .def("view", &Subscriber::view)
      .def("changed", &Subscriber::changed)
      .def("changes", changes, "name"_a, unlocked)
      .def("mark_read", &Subscriber::mark_read)
      .def("mark_all_changed", &Subscriber::mark_all_changed);
  nb::class_<InPlaceSubscriber>(module, "InPlaceSubscriber")
      .def(nb::init<const UnpackOptions&>(), "options"_a)
      .def("fingerprint", &InPlaceSubscriber::fingerprint)
      .def("adopt", &InPlaceSubscriber::adopt, "model"_a, unlocked)
      .def("prepare", prepare, "model"_a, "route"_a.noconvert(), "followed"_a.none())
      .def("changed", &InPlaceSubscriber::changed)
      .def("apply", apply_prepared, "model"_a, nb::call_guard<PostponedCtrlC>());
}

}  // namespace shoestring::python
