// What tensors are for.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

// Each role gets a share of the cap, whatever the scale of its values.
// The numbers are the packet format's, and permanent.
enum class Role : uint8_t {
  kParameter = 0,
  kGradient = 1,
  kActivation = 2,
  kOptimizer = 3,
  kControlVariate = 4,
  kBuffer = 5,
};

// One role for all tensors, or roles by name (in a list, by position: "0", "1", ...). A tensor
// left out is a buffer if it is recognised as a running statistic, and otherwise a parameter.
using Roles = std::variant<std::map<std::string, Role>, Role>;

// Each tensor's role if `Roles` leaves it out. Throws Error.
std::vector<Role> default_roles(const Tensors& tensors);

std::string_view role_name(Role role);
// Throws Error, listing the valid names.
Role parse_role(std::string_view name);

}  // namespace shoestring
