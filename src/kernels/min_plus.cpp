#include "kernels/min_plus.h"

#include <algorithm>

#define SHOESTRING_WIDE_KERNELS
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/min_plus.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

void lower(const Lanes* left, const LaneGroup* right, size_t count, LaneGroup& least) {
  constexpr hn::CappedTag<float, std::tuple_size_v<Lanes>> kF32;
  for (size_t lane = 0; lane < std::tuple_size_v<Lanes>; lane += hn::Lanes(kF32)) {
    auto least0 = hn::LoadU(kF32, &least[0][lane]);
    auto least1 = hn::LoadU(kF32, &least[1][lane]);
    auto least2 = hn::LoadU(kF32, &least[2][lane]);
    auto least3 = hn::LoadU(kF32, &least[3][lane]);
    for (size_t i = 0; i < count; ++i) {
      const auto shared = hn::LoadU(kF32, &left[i][lane]);
      least0 = hn::Min(least0, hn::Add(shared, hn::LoadU(kF32, &right[i][0][lane])));
      least1 = hn::Min(least1, hn::Add(shared, hn::LoadU(kF32, &right[i][1][lane])));
      least2 = hn::Min(least2, hn::Add(shared, hn::LoadU(kF32, &right[i][2][lane])));
      least3 = hn::Min(least3, hn::Add(shared, hn::LoadU(kF32, &right[i][3][lane])));
    }
    hn::StoreU(least0, kF32, &least[0][lane]);
    hn::StoreU(least1, kF32, &least[1][lane]);
    hn::StoreU(least2, kF32, &least[2][lane]);
    hn::StoreU(least3, kF32, &least[3][lane]);
  }
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(lower);

void min_plus(const Lanes* left, const LaneGroup* right, size_t count, LaneGroup& least) {
  HWY_DYNAMIC_DISPATCH(lower)(left, right, count, least);
}

void scalar::min_plus(const Lanes* left, const LaneGroup* right, size_t count, LaneGroup& least) {
  for (size_t i = 0; i < count; ++i) {
    for (size_t k = 0; k < least.size(); ++k) {
      for (size_t lane = 0; lane < least[k].size(); ++lane) {
        least[k][lane] = std::min(least[k][lane], left[i][lane] + right[i][k][lane]);
      }
    }
  }
}

}  // namespace shoestring
#endif
