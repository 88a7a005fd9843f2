// An input is a schedule's text. One that parses is edited, and replayed on a short chain.
#include "fuzz.h"

namespace shoestring {

void fuzz(ByteSpan input) {
  using recompute::Schedule;
  const recompute::Chain chain({{4, 4}, {8, 8, 0}, {3, 3, 3}, {3, 9, 9}, {3, 3}, {3, 3, 3}});
  const auto check = [](const Schedule& schedule) {
    require(is_accepted([&] { Schedule::parse(schedule.nested_text()); }) &&
                Schedule::parse(schedule.nested_text()) == schedule,
            "a schedule's text reads back as that schedule");
  };
  const Schedule schedule = Schedule::parse(as_text(input));
  check(schedule);
  check(schedule.without_leading_write());
  is_accepted([&] { check(schedule.without_suffix().first); });
  is_accepted([&] { require(schedule.shifted(3).shifted(-3) == schedule, "shifts undo"); });
  schedule.makespan();
  is_accepted([&] { schedule.makespan(&chain); });
  simulate(chain, schedule);
}

}  // namespace shoestring
