// One patch in the place of many.
#pragma once

#include "packet/base.h"
#include "shoestring/extras.h"
#include "shoestring/route.h"

namespace shoestring {

// An exact patch from the end of a route that starts with a full copy, to `goal`. It never holds
// more of that older model than a tile for each thread. Throws as a Replay does.
Bytes patch_between(Packets route, const IndexedBase& goal, const Extras& extras, int threads);

}  // namespace shoestring
