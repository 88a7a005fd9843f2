// Deciding each tensor's role.
#pragma once

#include <optional>
#include <vector>

#include "packet/base.h"
#include "shoestring/options.h"

namespace shoestring {

// The roles of `tensors`, in order. Throws Error if `roles` names a tensor that is neither among
// them nor in the base.
std::vector<Role> assign_roles(const Roles& roles, const Tensors& tensors, const IndexedBase* base);

// Whether the caller chose this tensor's role.
bool is_given(const Roles& roles, const std::string& name);

}  // namespace shoestring
