// Small named values that travel beside the tensors, always exactly.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace shoestring {

using Scalar = std::variant<bool, int64_t, double, std::string>;
using Extra = std::variant<Scalar, std::vector<Scalar>>;

// Names are distinct, text is UTF-8, and the order is kept.
using Extras = std::vector<std::pair<std::string, Extra>>;

}  // namespace shoestring
