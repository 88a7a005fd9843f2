#include "shoestring/budget.h"

#include <gmock/gmock.h>

#include <cmath>

#include "budget/solve.h"
#include "samples.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

TEST(Budget, GivesEachKindOfCap) {
  EXPECT_EQ(Budget({.max_bytes = 70}).cap(4000, 1000), 70);
  EXPECT_EQ(Budget({.ratio = 30}).cap(4000, 1000), 133);
  EXPECT_EQ(Budget({.bits = 2}).cap(4000, 1000), 250);
  EXPECT_EQ(Budget({.snr = 20}).cap(4000, 1000), std::nullopt);
  EXPECT_TRUE(Budget({.snr = 0}).is_set());
  EXPECT_FALSE(Budget(PackOptions()).is_set());
}

TEST(Budget, CountsTiedTensorsOnce) {
  Random random(1);
  const Tensor tensor = tensor_of("a", {1000}, normal_floats(1000, random));
  const Tensor tied{"b", tensor.dtype, tensor.shape, tensor.data};
  EXPECT_EQ(Budget({.ratio = 4}).cap(std::array{tensor, tied}), 1000);
}

TEST(Budget, RefusesWhatMakesNoSense) {
  EXPECT_THROW(Budget({.ratio = 0}), Error);
  EXPECT_THROW(Budget({.snr = NAN}), Error);
  EXPECT_THROW(Budget({.max_bytes = 100, .ratio = 2}), Error);
}

TEST(SolveUnderLimit, EndsUnderTheLimitWhateverThePrediction) {
  const Curve truth = [](double x) { return std::floor(std::exp2(x) * 100) / 100; };
  for (const Curve& predict :
       std::vector<Curve>{truth, [](double) { return 0.0; }, [](double) { return 1e9; },
                          [](double x) { return x; }}) {
    double last = 0;
    EXPECT_TRUE(solve_under_limit({1000, 4}, {0, 1000}, predict,
                                  [&](double x) { return last = truth(x); }));
    EXPECT_THAT(last, testing::AllOf(testing::Ge(1000 - 16), testing::Le(1000)));
  }
  EXPECT_FALSE(solve_under_limit({0.5, 0.1}, {0, 10}, truth, truth));
}

}  // namespace
}  // namespace shoestring
