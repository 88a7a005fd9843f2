// Blocks as views, which only C++ has. The rest is tested through Python.
#include "shoestring/blocking.h"

#include <gmock/gmock.h>

#include <numeric>

#include "base/overlap.h"
#include "base/tensor.h"
#include "samples.h"

namespace shoestring {
namespace {

TEST(Split, GivesViewsWhateverTheStrides) {
  std::vector<float> values(6);
  std::iota(values.begin(), values.end(), 0.0F);
  const auto blocks_of = [](const Tensor& tensor) {
    std::vector<std::vector<double>> blocks;
    for (const Tensor& view : placement::split(tensor, {.limit = 2})) {
      blocks.push_back(doubles_of(copy_of({{view}}).items[0]));
    }
    return blocks;
  };
  using Blocks = std::vector<std::vector<double>>;
  Tensor tensor{"w", DType::kFloat32, {2, 3}, values.data()};
  EXPECT_EQ(blocks_of(tensor), (Blocks{{0, 1, 3, 4}, {2, 5}}));
  tensor.strides = {1, 2};
  EXPECT_EQ(blocks_of(tensor), (Blocks{{0, 2, 1, 3}, {4, 5}}));
}

}  // namespace
}  // namespace shoestring
