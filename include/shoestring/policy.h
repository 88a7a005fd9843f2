// Choosing how each tensor is coded, for those who need a particular method.
// docs/reference/codecs.md has the recipes. Policies are immutable and cheap to copy, and their
// constructors throw Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shoestring/base.h"
#include "shoestring/role.h"
#include "shoestring/tensor.h"

namespace shoestring {

// The value codecs that a recipe can name, besides "auto" and "lossless".
std::vector<std::string_view> codec_names();

struct Choice {
  std::string recipe;
  // The coded size over the tensor's own, counting the values' codes alone. It is 1 where the size
  // depends on the values.
  double ratio = 1;
};

class Policy {
 public:
  // "auto": within the budget, or lossless if there is none.
  Policy() = default;
  // One recipe for all tensors, such as "fp16" or "topk(0.01)+signsplit8".
  Policy(std::string_view recipe);
  Policy(const char* recipe) : Policy(std::string_view(recipe)) {}
  Policy(const std::string& recipe) : Policy(std::string_view(recipe)) {}

  // What a tensor of this name, dtype and shape gets. It needs no data.
  Choice choose(const Tensor& tensor, std::optional<Role> role = {},
                std::optional<size_t> position = {}) const;

  // The size of a packet with no extras, from dtypes and shapes alone. It is exact for value codecs
  // without a selection, unless a tensor is unchanged, tied or not finite. It errs a little high
  // for top-k, and counts tensors left to "auto", "lossless" or "nonzero" at their own size.
  uint64_t estimate(const Tensors& tensors, const BaseRef& base = {},
                    const Roles& roles = {}) const;

  struct Rule;  // the library's own
  const Rule& rule() const;

 protected:
  explicit Policy(Rule rule);

 private:
  std::shared_ptr<const Rule> rule_;
};

// By the number of elements.
struct BySize : Policy {
  BySize(uint64_t threshold, const Policy& less, const Policy& greater_equal);
};

struct ByRole : Policy {
  explicit ByRole(const std::map<Role, Policy>& roles, Policy otherwise = {});
};

// A tensor that matches nothing, with no `otherwise`, is an error when it is packed.
struct ByName : Policy {
  // A tensor's own name comes first, and then the first glob that matches it.
  explicit ByName(std::vector<std::pair<std::string, Policy>> names,
                  std::optional<Policy> otherwise = {});
};

struct ByPosition : Policy {
  explicit ByPosition(std::vector<Policy> policies, std::optional<Policy> otherwise = {});
};

// Sends just the elements at these row-major positions, which must ascend strictly, with a value
// codec.
struct Indices : Policy {
  explicit Indices(std::vector<uint64_t> positions, std::string_view codec = "raw");
};

}  // namespace shoestring
