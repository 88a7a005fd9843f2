// Finding which tensor makes a base the wrong one.
#pragma once

#include <optional>
#include <string>

#include "packet/read.h"

namespace shoestring {

// Says how the first tensor that is known to differ does, for a packet that is not bound. A
// fingerprint alone does not tell, so there may be no answer.
std::optional<std::string> find_difference(const Packet& packet, const IndexedBase& base);

}  // namespace shoestring
