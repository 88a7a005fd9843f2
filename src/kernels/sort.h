// Sorting floats by their bits, which for many is several times faster than comparing them.
#pragma once

#include <vector>

namespace shoestring {

// Ascending. None may be NaN.
void sort_floats(std::vector<float>& values);

}  // namespace shoestring
