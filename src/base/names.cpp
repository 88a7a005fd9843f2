#include "base/names.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace shoestring {

std::vector<std::string_view> split_name(std::string_view name) {
  std::vector<std::string_view> parts;
  for (size_t first = 0; first <= name.size(); first += parts.back().size() + 1) {
    parts.push_back(name.substr(first, name.find_first_of("./@", first) - first));
  }
  return parts;
}

bool mentions(std::string_view name, std::initializer_list<std::string_view> marks) {
  std::string words = "_";
  for (const char letter : name)
    words += std::isalpha(static_cast<uint8_t>(letter)) != 0 ? static_cast<char>(letter | 32) : '_';
  words += '_';
  return std::ranges::any_of(marks, [&](auto mark) { return words.find(mark) != words.npos; });
}

std::string strip_wrappers(std::string_view name) {
  constexpr std::array<std::string_view, 4> kWrappers = {
      "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"};
  const auto is_in_name = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (std::ranges::none_of(kWrappers, is_in_name)) return std::string(name);
  std::string stripped;
  for (const std::string_view part : split_name(name)) {
    const std::string_view with_end = name.substr(0, part.size() + 1);
    name.remove_prefix(with_end.size());
    if (!with_end.ends_with('.') || std::ranges::count(kWrappers, part) == 0) stripped += with_end;
  }
  return stripped;
}

bool is_extra_state(std::string_view name) {
  constexpr std::string_view kPart = "_extra_state";
  return name.find(kPart) != std::string_view::npos &&
         std::ranges::count(split_name(name), kPart) != 0;
}

}  // namespace shoestring
