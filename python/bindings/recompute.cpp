#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <new>

#include "bindings.h"

namespace shoestring::python {
namespace {

using recompute::Chain;
using recompute::Mode;
using recompute::Schedule;
using Times = std::vector<double>;
using Sizes = std::vector<int64_t>;

void construct(Chain* self, const Times& ftime, const Times& btime, const Sizes& x,
               const Sizes& xbar, const Sizes& ftmp, const Sizes& btmp) {
  new (self) Chain({ftime, btime, x, xbar, ftmp, btmp});
}

recompute::PlanOptions options_of(std::optional<bool> is_exact, size_t slots) {
  if (!is_exact) return {Mode::kAuto, slots};
  return {*is_exact ? Mode::kExact : Mode::kFast, slots};
}

nb::tuple plan(const Chain& chain, uint64_t budget, std::optional<bool> is_exact, size_t slots,
               const std::vector<std::optional<std::pair<int64_t, double>>>& dear_parts) {
  std::vector<std::optional<recompute::DearPart>> parts(dear_parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    if (const auto& part = dear_parts[i]) parts[i] = {part->first, part->second};
  }
  const recompute::Plan found = without_gil([&] {
    const recompute::PlanOptions options = options_of(is_exact, slots);
    return parts.empty() ? recompute::plan(chain, budget, options)
                         : recompute::plan_within_stages(chain, parts, budget, options);
  });
  return nb::make_tuple(found.schedule, found.peak, found.time, found.overhead,
                        found.mode == Mode::kExact, found.slot_bytes, found.partial);
}

nb::list tradeoff(const Chain& chain, std::optional<bool> is_exact, size_t slots) {
  nb::list points;
  for (const auto& [peak, time] :
       without_gil([&] { return recompute::tradeoff(chain, options_of(is_exact, slots)); })) {
    points.append(nb::make_tuple(peak, time));
  }
  return points;
}

nb::tuple simulate(const Chain& chain, const Schedule& schedule) {
  const recompute::Replay replay = recompute::simulate(chain, schedule);
  return nb::make_tuple(replay.peak, replay.time, replay.ends, replay.bytes);
}

}  // namespace

void bind_recompute(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Chain>(module, "Chain").def("__init__", construct);
  nb::class_<Schedule>(module, "Schedule")
      .def_static("parse", &Schedule::parse)
      .def("text", &Schedule::text)
      .def("nested_text", &Schedule::nested_text)
      .def("makespan", &Schedule::makespan, "chain"_a.none())
      .def("shifted", &Schedule::shifted)
      .def("without_leading_write", &Schedule::without_leading_write)
      .def("without_suffix", &Schedule::without_suffix);
  module.def("plan", plan, "chain"_a, "budget"_a, "is_exact"_a.none(), "slots"_a, "dear_parts"_a);
  module.def("tradeoff", tradeoff, "chain"_a, "is_exact"_a.none(), "slots"_a);
  module.def("simulate", simulate);
}

}  // namespace shoestring::python
