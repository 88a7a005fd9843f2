#include "shoestring/options.h"

#include <array>

#include "base/text.h"

namespace shoestring {
namespace {

constexpr std::array<std::string_view, 6> kRoles = {"parameter", "gradient",        "activation",
                                                    "optimizer", "control_variate", "buffer"};
constexpr std::array<std::string_view, 2> kEfforts = {"best", "fast"};

}  // namespace

std::string_view role_name(Role role) { return kRoles.at(static_cast<size_t>(role)); }

Role parse_role(std::string_view name) { return static_cast<Role>(choose("role", name, kRoles)); }

Effort parse_effort(std::string_view name) {
  return static_cast<Effort>(choose("effort", name, kEfforts));
}

}  // namespace shoestring
