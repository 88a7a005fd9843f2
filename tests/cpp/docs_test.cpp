// The example of docs/guides/cpp.md. tests/python/test_docs.py holds the two alike.
#include <gtest/gtest.h>
#include <shoestring/shoestring.h>

#include "samples.h"

namespace {

shoestring::Bytes pack_layer(const float* now, const float* before) {
  using shoestring::DType;
  const shoestring::Tensors tensors{{{"weight", DType::kFloat32, {300, 200}, now}}};
  const shoestring::Tensors base{{{"weight", DType::kFloat32, {300, 200}, before}}};
  return shoestring::pack(tensors, &base, {.ratio = 100});
}

TEST(Docs, ALayerFillsItsBudget) {
  shoestring::Random random(0);
  const std::vector<float> now = shoestring::update_floats(300, 200, random);
  const std::vector<float> before(now.size());
  const size_t size = pack_layer(now.data(), before.data()).size();
  EXPECT_LE(size, 2400);
  EXPECT_GE(size, 2280);
}

}  // namespace
