// Finding tensors that need to be sent only once.
#pragma once

#include "exchange/draft.h"

namespace shoestring {

// Ties each changed draft to an earlier one with the same values, base, residual and recipe. It
// goes by content, because tied weights lose their shared memory in files, copies and device
// transfers.
void tie_equal_drafts(Drafts drafts);

}  // namespace shoestring
