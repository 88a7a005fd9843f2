#include "kernels/targets.h"

#include <hwy/highway.h>

namespace shoestring {

void for_each_target(const std::function<void(std::string_view)>& use) {
  const auto force = [](int64_t target) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  };
  try {
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      force(target);
      use(hwy::TargetName(target));
    }
  } catch (...) {
    force(0);
    throw;
  }
  force(0);
}

}  // namespace shoestring
