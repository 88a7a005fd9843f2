#include "kernels/product.h"

#include <array>
#include <numeric>

#include "base/bytes.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoestring::HWY_NAMESPACE {
namespace {

// A patch of the result is summed in registers: two vectors wide, and as high as sixteen allow.
constexpr size_t kPatchWidth = 2 * kLanes;
constexpr size_t kFloatRows = 6;
constexpr size_t kIntegerRows = 4;

template <size_t kRows>
HWY_INLINE void add_float_patch(Strided left, Rows<const float> right, size_t inner,
                                Rows<float> out) {
  std::array<VecF32, 2 * kRows> sums;
  sums.fill(hn::Zero(kF32));
  for (size_t i = 0; i < inner; ++i) {
    const auto low = hn::LoadU(kF32, right[i]);
    const auto high = hn::LoadU(kF32, right[i] + kLanes);
    HWY_UNROLL(6)
    for (size_t row = 0; row < kRows; ++row) {
      const auto value =
          hn::Set(kF32, left.data[(row * left.row_stride) + (i * left.column_stride)]);
      sums[2 * row] = hn::MulAdd(value, low, sums[2 * row]);
      sums[(2 * row) + 1] = hn::MulAdd(value, high, sums[(2 * row) + 1]);
    }
  }
  HWY_UNROLL(12)
  for (size_t i = 0; i < sums.size(); ++i) {
    float* place = out[i / 2] + (i % 2 * kLanes);
    hn::StoreU(hn::LoadU(kF32, place) + sums[i], kF32, place);
  }
}

// Does as many whole patches of `kRows` as fit from `row` on, and returns the next row.
template <size_t kRows>
size_t add_float_rows(size_t row, Strided left, Rows<const float> right, Extent extent,
                      Rows<float> out) {
  for (; row + kRows <= extent.rows; row += kRows) {
    const Strided band{left.data + (row * left.row_stride), left.row_stride, left.column_stride};
    for (size_t column = 0; column < extent.columns; column += kPatchWidth) {
      add_float_patch<kRows>(band, {right.data + column, right.stride}, extent.inner,
                             {out[row] + column, out.stride});
    }
  }
  return row;
}

void multiply_floats(Strided left, Rows<const float> right, Extent extent, Rows<float> out) {
  size_t row = add_float_rows<kFloatRows>(0, left, right, extent, out);
  row = add_float_rows<2>(row, left, right, extent, out);
  add_float_rows<1>(row, left, right, extent, out);
}

float dot_floats(const float* one, const float* other, size_t count) {
  auto sum = hn::Zero(kF32);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    sum += hn::LoadU(kF32, one + i) * hn::LoadU(kF32, other + i);
  return sum_of(sum) + scalar::dot(one + i, other + i, count - i);
}

#if HWY_TARGET == HWY_SCALAR
void multiply_integers(Rows<const int16_t> left, const int16_t* panels, Extent extent,
                       Rows<float> out) {
  scalar::multiply(left, panels, extent, out);
}
#else
template <size_t kRows>
HWY_INLINE void integer_patch(Rows<const int16_t> left, const int16_t* right, size_t inner,
                              Rows<float> out) {
  const hn::Repartition<int16_t, decltype(kI32)> pairs;
  // Some targets spread a sum over two vectors. The others leave the second alone.
  std::array<VecI32, 2 * kRows> sums;
  std::array<VecI32, 2 * kRows> spills;
  sums.fill(hn::Zero(kI32));
  spills.fill(hn::Zero(kI32));
  for (size_t i = 0; i < inner; i += 2, right += 2 * kPanel) {
    const std::array halves = {hn::LoadU(pairs, right), hn::LoadU(pairs, right + (2 * kLanes))};
    HWY_UNROLL(8)
    for (size_t j = 0; j < sums.size(); ++j) {
      const auto pair = hn::BitCast(pairs, hn::Set(kI32, load<int32_t>(left[j / 2] + i)));
      sums[j] = hn::ReorderWidenMulAccumulate(kI32, pair, halves[j % 2], sums[j], spills[j]);
    }
  }
  HWY_UNROLL(8)
  for (size_t j = 0; j < sums.size(); ++j) {
    hn::StoreU(hn::ConvertTo(kF32, hn::RearrangeToOddPlusEven(sums[j], spills[j])), kF32,
               out[j / 2] + (j % 2 * kLanes));
  }
}

void multiply_integers(Rows<const int16_t> left, const int16_t* panels, Extent extent,
                       Rows<float> out) {
  for (size_t column = 0; column < extent.columns; column += kPatchWidth) {
    const int16_t* right = panels + place_in_panels(0, column, extent.inner);
    size_t row = 0;
    for (; row + kIntegerRows <= extent.rows; row += kIntegerRows) {
      integer_patch<kIntegerRows>({left[row], left.stride}, right, extent.inner,
                                  {out[row] + column, out.stride});
    }
    for (; row < extent.rows; ++row) {
      integer_patch<1>({left[row], 0}, right, extent.inner, {out[row] + column, 0});
    }
  }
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
        sum += left.data[(row * left.row_stride) + (i * left.column_stride)] * right[i][column];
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
