#include "shoestring/chain.h"

#include <string>
#include <type_traits>
#include <utility>

#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring::recompute {
namespace {

std::string item(const char* name, size_t index) {
  return std::string(name) + "[" + std::to_string(index) + "]";
}

// The limits keep every sum over a schedule within its type.
template <class Number>
void check(const char* name, const std::vector<Number>& numbers, size_t length, size_t stages) {
  constexpr double kLimit = std::is_integral_v<Number> ? 0x1p48 : 1e100;
  if (numbers.size() != length) {
    throw Error(std::string(name) + " has " + std::to_string(numbers.size()) + " values, but the " +
                std::to_string(stages) + " stages of ftime need " + std::to_string(length));
  }
  for (size_t i = 0; i < length; ++i) {
    const auto number = static_cast<double>(numbers[i]);
    if (number >= 0 && number <= kLimit) continue;
    const std::string what = item(name, i) + " is " + describe(number);
    if (number > 0) throw Unsupported(what + ", which is past the limit of " + describe(kLimit));
    throw Error(what + ", but must be a number from 0");
  }
}

}  // namespace

Chain::Chain(Profile profile) : profile_(std::move(profile)) {
  const size_t n = stages();
  if (n > kMaxStages) {
    throw Unsupported("a chain of " + std::to_string(n) + " stages is past the limit of " +
                      std::to_string(kMaxStages) + "; join neighbours");
  }
  check("ftime", profile_.ftime, n, n);
  check("btime", profile_.btime, n + 1, n);
  check("x", profile_.x, n + 1, n);
  check("xbar", profile_.xbar, n + 1, n);
  check("ftmp", profile_.ftmp, n, n);
  check("btmp", profile_.btmp, n + 1, n);
  for (size_t i = 1; i <= n; ++i) {
    if (profile_.xbar[i] < profile_.x[i]) {
      throw Error(item("xbar", i) + " is less than " + item("x", i) + ", which it includes");
    }
  }
}

}  // namespace shoestring::recompute
