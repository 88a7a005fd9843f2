#include "shoestring/schedule.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring::recompute {
namespace {

// By OpKind.
constexpr std::array<std::string_view, 9> kNames = {"Fe", "CF", "Fn", "F", "L",
                                                    "B",  "WM", "RM", "DM"};

std::optional<uint32_t> parse_stage(std::string_view digits) {
  uint32_t stage = 0;
  const char* last = std::to_address(digits.end());
  const auto [end, error] = std::from_chars(std::to_address(digits.begin()), last, stage);
  return error == std::errc() && end == last ? std::optional(stage) : std::nullopt;
}

Op parse_op(std::string_view word) {
  if (word == "L") return {OpKind::kLoss};
  const size_t bar = word.find('_');
  const auto* name = std::ranges::find(kNames, word.substr(0, bar));
  if (bar != std::string_view::npos && name != kNames.end() && *name != "L") {
    const auto kind = static_cast<OpKind>(name - kNames.begin());
    const std::string_view range = word.substr(bar + 1);
    const size_t arrow = range.find("->");
    const auto first = parse_stage(range.substr(0, arrow));
    if (first && arrow == std::string_view::npos) return {kind, *first};
    if (first && kind == OpKind::kForward) {
      const auto last = parse_stage(range.substr(arrow + 2));
      if (last >= first) return {kind, *first, last};
    }
  }
  throw Error(quote(word) + " is no operation; write them like Fe_0, CF_1, Fn_2, F_3->5, L or B_0");
}

double time_of(const Op& op, const Chain* chain) {
  if (op.kind == OpKind::kLoss || op.kind > OpKind::kBackward) return 0;
  const uint32_t last = op.last.value_or(op.stage);
  if (chain == nullptr) return 1.0 + last - op.stage;
  if (last >= chain->stages()) throw Error("the chain has no stage for " + to_string(op));
  if (op.kind == OpKind::kBackward) return chain->profile().btime[op.stage];
  double time = 0;
  for (size_t stage = op.stage; stage <= last; ++stage) time += chain->profile().ftime[stage];
  return time;
}

}  // namespace

std::string to_string(const Op& op) {
  std::string text(kNames.at(static_cast<size_t>(op.kind)));
  if (op.kind != OpKind::kLoss) text.append("_").append(std::to_string(op.stage));
  if (op.last) text.append("->").append(std::to_string(*op.last));
  return text;
}

Schedule Schedule::parse(std::string_view text) {
  Schedule schedule;
  int64_t depth = 0;
  while (!text.empty() && depth >= 0) {
    const size_t length = std::min(text.find_first_of("[] \t\r\n"), text.size());
    if (length > 0) {
      schedule.ops_.push_back(parse_op(text.substr(0, length)));
    } else if (text[0] == '[' || text[0] == ']') {
      schedule.brackets_.push_back({schedule.ops_.size(), text[0] == '['});
      depth += text[0] == '[' ? 1 : -1;
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  if (depth != 0) throw Error("a schedule's brackets do not match");
  return schedule;
}

std::string Schedule::text() const { return Schedule(ops_).nested_text(); }

std::string Schedule::nested_text() const {
  std::string text;
  const auto start_word = [&] {
    if (!text.empty() && text.back() != '[') text += ' ';
  };
  auto bracket = brackets_.begin();
  for (size_t i = 0; i <= ops_.size(); ++i) {
    for (; bracket != brackets_.end() && bracket->before == i; ++bracket) {
      if (bracket->opens) start_word();
      text += bracket->opens ? '[' : ']';
    }
    if (i == ops_.size()) break;
    start_word();
    text += to_string(ops_[i]);
  }
  return text;
}

double Schedule::makespan(const Chain* chain) const {
  double time = 0;
  for (const Op& op : ops_) time += time_of(op, chain);
  return time;
}

Schedule Schedule::shifted(int64_t by) const {
  Schedule result = *this;
  for (Op& op : result.ops_) {
    if (op.kind == OpKind::kLoss) continue;
    if (by < -int64_t{op.stage} || by > int64_t{UINT32_MAX - op.last.value_or(op.stage)}) {
      throw Error(to_string(op) + " cannot be shifted by " + std::to_string(by));
    }
    op.stage += static_cast<uint32_t>(by);
    if (op.last) *op.last += static_cast<uint32_t>(by);
  }
  return result;
}

Schedule Schedule::without_leading_write() const {
  Schedule result = *this;
  const bool is_nested = !brackets_.empty() && brackets_[0].before == 0;
  if (!is_nested && !ops_.empty() && ops_[0].kind == OpKind::kWrite) result.erase(0, 1);
  return result;
}

std::pair<Schedule, std::optional<uint32_t>> Schedule::without_suffix() const {
  const auto loss =
      static_cast<size_t>(std::ranges::find(ops_, OpKind::kLoss, &Op::kind) - ops_.begin());
  if (loss == ops_.size()) throw Error("the schedule has no L");
  size_t count = 0;
  while (count < loss && ops_[loss - count - 1].kind == OpKind::kKeep) {
    const uint32_t stage = ops_[loss - count - 1].stage;
    ++count;
    if (loss + count == ops_.size() || ops_[loss + count] != Op{OpKind::kBackward, stage} ||
        stage + count - 1 != ops_[loss - 1].stage) {
      throw Error("the B's after L do not undo the Fe's before it, stage by stage");
    }
  }
  if (count == 0) return {*this, std::nullopt};
  Schedule rest = *this;
  rest.erase(loss + 1, count);
  rest.erase(loss - count, count);
  return {rest, ops_[loss - count].stage};
}

void Schedule::erase(size_t first, size_t count) {
  const auto start = ops_.begin() + static_cast<ptrdiff_t>(first);
  ops_.erase(start, start + static_cast<ptrdiff_t>(count));
  for (Bracket& bracket : brackets_) {
    if (bracket.before > first) bracket.before -= std::min(count, bracket.before - first);
  }
}

}  // namespace shoestring::recompute
