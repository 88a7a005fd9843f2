// These plain loops are compiled for each target, and so need no scalar twins.
#include "kernels/cast.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/bytes.h"
#include "base/values.h"
#include "kernels/convert.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cast.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

constexpr uint16_t kHalfInfinity = 0x7C00;

void to_bfloat16(const float* in, size_t count, uint16_t* HWY_RESTRICT out) {
  for (size_t i = 0; i < count; ++i) {
    const auto bits = load<uint32_t>(in, i);
    const uint32_t rounded = std::isnan(in[i]) ? 0x7FC00000 : bits + 0x7FFF + ((bits >> 16) & 1);
    out[i] = static_cast<uint16_t>(rounded >> 16);
  }
}

void to_float16(const float* in, size_t count, uint16_t* HWY_RESTRICT out) {
  constexpr float kOverflows = 65520;
  std::array<float, kBlock> finite;
  for (size_t i = 0; i < count; ++i) finite[i] = std::abs(in[i]) < kOverflows ? in[i] : 0;
  narrow(DType::kFloat16, finite.data(), count, out);
  for (size_t i = 0; i < count; ++i) {
    const uint16_t infinity = in[i] < 0 ? kHalfInfinity | 0x8000 : kHalfInfinity;
    const uint16_t special = std::isnan(in[i]) ? 0x7E00 : infinity;
    out[i] = std::abs(in[i]) < kOverflows ? out[i] : special;
  }
}

void to_float32(DType from, const void* in, size_t count, float* HWY_RESTRICT out) {
  if (from == DType::kFloat64) {
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<float>(load<double>(in, i));
    return;
  }
  widen(from, in, count, out);
  for (size_t i = 0; from == DType::kFloat16 && i < count; ++i) {
    const auto bits = load<uint16_t>(in, i);
    if ((bits & 0x7FFF) == kHalfInfinity) out[i] = bits == kHalfInfinity ? INFINITY : -INFINITY;
  }
}

void cast_any(DType from, const void* in, size_t count, DType to, void* out) {
  std::array<float, kBlock> widened;
  if (from != DType::kFloat32) to_float32(from, in, count, widened.data());
  const float* floats = from == DType::kFloat32 ? static_cast<const float*>(in) : widened.data();
  if (to == DType::kFloat32) std::memcpy(out, floats, count * sizeof(float));
  if (to == DType::kBFloat16) to_bfloat16(floats, count, static_cast<uint16_t*>(out));
  if (to == DType::kFloat16) to_float16(floats, count, static_cast<uint16_t*>(out));
}

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(cast_any);

void cast(DType from, const void* in, size_t count, DType to, void* out) {
  HWY_DYNAMIC_DISPATCH(cast_any)(from, in, count, to, out);
}

}  // namespace shoestring
#endif
