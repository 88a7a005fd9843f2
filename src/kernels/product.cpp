#include "kernels/product.h"

#include <numeric>
#include <type_traits>

#include "base/bytes.h"

#define SHOESTRING_WIDE_KERNELS
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kPanel> kF32;
constexpr size_t kLanes = hn::MaxLanes(kF32);

// A patch of the result is summed in registers, of which AVX-512 has twice as many.
constexpr size_t kWidestPatch = kLanes == kPanel ? 4 : 2;

template <size_t kCount>
using Count = std::integral_constant<size_t, kCount>;

// Covers `length` with calls of `visit(start, Count<n>())`, each for n times `unit`. It takes
// kMost while that fits, and then half as many, and so on.
template <size_t kMost, class Visit>
HWY_INLINE void cover(size_t length, size_t unit, const Visit& visit, size_t start = 0) {
  for (; start + (kMost * unit) <= length; start += kMost * unit) visit(start, Count<kMost>());
  if constexpr (kMost > 1) cover<kMost / 2>(length, unit, visit, start);
}

template <size_t kRows, size_t kVectors>
HWY_NOINLINE void add_float_patch(Strided left, Rows<const float> right, size_t inner,
                                  Rows<float> out) {
  hn::Vec<decltype(kF32)> sums[kRows * kVectors];
  HWY_UNROLL(24)
  for (size_t j = 0; j < kRows * kVectors; ++j) sums[j] = hn::Zero(kF32);
  for (size_t i = 0; i < inner; ++i) {
    HWY_UNROLL(24)
    for (size_t j = 0; j < kRows * kVectors; ++j) {
      sums[j] = hn::MulAdd(hn::Set(kF32, left.from(j / kVectors, i).data[0]),
                           hn::LoadU(kF32, right[i] + (j % kVectors * kLanes)), sums[j]);
    }
  }
  HWY_UNROLL(24)
  for (size_t j = 0; j < kRows * kVectors; ++j) {
    float* place = out[j / kVectors] + (j % kVectors * kLanes);
    hn::StoreU(hn::LoadU(kF32, place) + sums[j], kF32, place);
  }
}

void multiply_floats(Strided left, Rows<const float> right, Extent extent, Rows<float> out) {
  cover<6>(extent.rows, 1, [&](size_t row, auto rows) {
    cover<kWidestPatch>(extent.columns, kLanes, [&](size_t column, auto vectors) {
      add_float_patch<rows, vectors>(left.from(row, 0), right.from(0, column), extent.inner,
                                     out.from(row, column));
    });
  });
}

float dot_floats(const float* one, const float* other, size_t count) {
  const hn::CappedTag<float, 8> lanes;
  auto sum = hn::Zero(lanes);
  size_t i = 0;
  for (; i + hn::Lanes(lanes) <= count; i += hn::Lanes(lanes)) {
    sum += hn::LoadU(lanes, one + i) * hn::LoadU(lanes, other + i);
  }
  return hn::GetLane(hn::SumOfLanes(lanes, sum)) + scalar::dot(one + i, other + i, count - i);
}

#if HWY_TARGET == HWY_SCALAR
void multiply_integers(Rows<const int16_t> left, const int16_t* panels, Extent extent,
                       Rows<float> out) {
  scalar::multiply(left, panels, extent, out);
}
#else
template <size_t kRows, size_t kVectors>
HWY_NOINLINE void integer_patch(Rows<const int16_t> left, const int16_t* right, size_t inner,
                                Rows<float> out) {
  const hn::RebindToSigned<decltype(kF32)> wide;
  const hn::Repartition<int16_t, decltype(kF32)> pairs;
  // Some targets spread a sum over two vectors. The others leave the second alone.
  hn::Vec<decltype(wide)> sums[kRows * kVectors];
  hn::Vec<decltype(wide)> spills[kRows * kVectors];
  HWY_UNROLL(16)
  for (size_t j = 0; j < kRows * kVectors; ++j) sums[j] = spills[j] = hn::Zero(wide);
  // gcc copies every sum at the end of each turn of this loop, so a turn takes several pairs.
  cover<2>(inner, 2, [&](size_t first, auto steps) HWY_ATTR {
    const size_t count = steps;
    HWY_UNROLL(4)
    for (size_t step = 0; step < count; ++step) {
      const size_t i = first + (2 * step);
      HWY_UNROLL(16)
      for (size_t j = 0; j < kRows * kVectors; ++j) {
        const auto pair = hn::BitCast(pairs, hn::Set(wide, load<int32_t>(left[j / kVectors] + i)));
        const auto columns = hn::LoadU(
            pairs, right + (i * kPanel) + place_in_panels(0, j % kVectors * kLanes, inner));
        sums[j] = hn::ReorderWidenMulAccumulate(wide, pair, columns, sums[j], spills[j]);
      }
    }
  });
  HWY_UNROLL(16)
  for (size_t j = 0; j < kRows * kVectors; ++j) {
    hn::StoreU(hn::ConvertTo(kF32, hn::RearrangeToOddPlusEven(sums[j], spills[j])), kF32,
               out[j / kVectors] + (j % kVectors * kLanes));
  }
}

void multiply_integers(Rows<const int16_t> left, const int16_t* panels, Extent extent,
                       Rows<float> out) {
  cover<kWidestPatch>(extent.columns, kLanes, [&](size_t column, auto vectors) {
    cover<4>(extent.rows, 1, [&](size_t row, auto rows) {
      integer_patch<rows, vectors>(left.from(row, 0),
                                   panels + place_in_panels(0, column, extent.inner), extent.inner,
                                   out.from(row, column));
    });
  });
}
#endif

}  // namespace
}  // namespace shoestring::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoestring {

HWY_EXPORT(multiply_floats);
HWY_EXPORT(dot_floats);
HWY_EXPORT(multiply_integers);

void multiply_add(Strided left, Rows<const float> right, Extent extent, Rows<float> out) {
  HWY_DYNAMIC_DISPATCH(multiply_floats)(left, right, extent, out);
}

float dot(const float* one, const float* other, size_t count) {
  return HWY_DYNAMIC_DISPATCH(dot_floats)(one, other, count);
}

void multiply(Rows<const int16_t> left, const int16_t* panels, Extent extent, Rows<float> out) {
  HWY_DYNAMIC_DISPATCH(multiply_integers)(left, panels, extent, out);
}

void scalar::multiply_add(Strided left, Rows<const float> right, Extent extent, Rows<float> out) {
  for (size_t row = 0; row < extent.rows; ++row) {
    for (size_t column = 0; column < extent.columns; ++column) {
      float sum = 0;
      for (size_t i = 0; i < extent.inner; ++i) {
        sum += left.from(row, i).data[0] * right[i][column];
      }
      out[row][column] += sum;
    }
  }
}

float scalar::dot(const float* one, const float* other, size_t count) {
  return std::inner_product(one, one + count, other, 0.0F);
}

void scalar::multiply(Rows<const int16_t> left, const int16_t* panels, Extent extent,
                      Rows<float> out) {
  for (size_t row = 0; row < extent.rows; ++row) {
    for (size_t column = 0; column < extent.columns; ++column) {
      uint32_t sum = 0;
      for (size_t i = 0; i < extent.inner; ++i) {
        sum +=
            static_cast<uint32_t>(left[row][i] * panels[place_in_panels(i, column, extent.inner)]);
      }
      out[row][column] = static_cast<float>(static_cast<int32_t>(sum));
    }
  }
}

}  // namespace shoestring
#endif
