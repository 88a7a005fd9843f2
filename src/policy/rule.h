// The inside of a Policy, and following it down to a recipe.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "packet/packet.h"
#include "policy/recipe.h"
#include "shoestring/policy.h"

namespace shoestring {

inline constexpr size_t kMaxPolicyDepth = 64;

struct SizeRule {
  uint64_t threshold;
  Policy less;
  Policy greater_equal;
};

struct RoleRule {
  std::map<Role, Policy> roles;
  Policy otherwise;
};

struct NameRule {
  std::vector<std::pair<std::string, Policy>> entries;
  std::optional<Policy> otherwise;
  bool is_by_position = false;
  NameIndex exact{};
  std::vector<size_t> globs{};
};

struct Policy::Rule {
  std::variant<Recipe, SizeRule, RoleRule, NameRule> choice{};
  size_t depth = 0;
};

// The recipe by which an entry is coded if its values are finite: the one that the policy gives, or
// "lossless" for what must be exact. Running statistics and delicate entries take a lossy named
// codec only if the policy singles them out. Throws Error if it has none for the entry.
Recipe recipe_for(const Policy& policy, const Entry& entry, size_t position,
                  bool is_optimizer_state = false);

// Throws Error for a name, glob or position in the policy that matches none of the tensors.
// `list_tensors` is called only if it has any.
void check_keys(const Policy& policy, const std::function<std::vector<Tensor>()>& list_tensors);

// The recipe's value codec for these values, or "raw" if that would be no smaller.
const CodecRow& codec_for(const Recipe& recipe, const Layout& layout);

}  // namespace shoestring
