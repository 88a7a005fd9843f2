#define SHOESTRING_WIDE_KERNELS
#include "kernels/targets.h"

#include <gtest/gtest.h>
#include <hwy/highway.h>

#include "samples.h"

namespace shoestring {

void on_every_target(const std::function<void()>& check) {
  const auto force = [](int64_t targets) {
    hwy::SetSupportedTargetsForTest(targets);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  };
  try {
    const int64_t supported = hwy::SupportedTargets();
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      force(supported & -target);  // Lesser ones have higher bits, and serve kernels that lack it.
      SCOPED_TRACE(hwy::TargetName(target));
      check();
    }
  } catch (...) {
    force(0);
    throw;
  }
  force(0);
}

}  // namespace shoestring
