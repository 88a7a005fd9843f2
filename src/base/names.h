// What a tensor's name tells about it.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

// The parts of a name, between its dots, slashes and at signs.
std::vector<std::string_view> split_name(std::string_view name);

// Whether the name holds any of `marks`, once it is in lower case, with an underscore at each end
// and in place of anything but a letter.
bool mentions(std::string_view name, std::initializer_list<std::string_view> marks);

// The name without the parts that wrappers add, such as DDP's "module." and torch.compile's
// "_orig_mod.".
std::string strip_wrappers(std::string_view name);

}  // namespace shoestring
