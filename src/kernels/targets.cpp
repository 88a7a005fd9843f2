#define SHOESTRING_WIDE_KERNELS
#include "kernels/targets.h"

#include <hwy/highway.h>

namespace shoestring {

void for_each_target(const std::function<void(std::string_view)>& use) {
  const auto force = [](int64_t targets) {
    hwy::SetSupportedTargetsForTest(targets);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  };
  try {
    const int64_t supported = hwy::SupportedTargets();
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      force(supported & -target);  // Lesser ones have higher bits, and serve kernels that lack it.
      use(hwy::TargetName(target));
    }
  } catch (...) {
    force(0);
    throw;
  }
  force(0);
}

}  // namespace shoestring
