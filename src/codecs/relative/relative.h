// The "relative" codec: every value comes back within `tolerance` times its own magnitude.
//
// It is for running statistics, where a variance of 1e-6 beside one of 1e3 matters as much. Those
// are small, so it is plain rather than fast.
#pragma once

#include "codecs/codec.h"

namespace shoestring {

const Codec& relative_codec();

}  // namespace shoestring
