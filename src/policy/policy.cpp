#include "shoestring/policy.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "base/constant.h"
#include "base/dtype.h"
#include "base/text.h"
#include "policy/rule.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr std::string_view kGlobCharacters = "*?[";

size_t depth_of(const Policy& policy) { return policy.rule().depth; }

template <class Entries>
size_t depth_over(const Entries& entries, const std::optional<Policy>& otherwise) {
  size_t depth = otherwise ? 1 + depth_of(*otherwise) : 0;
  for (const auto& [key, policy] : entries) depth = std::max(depth, 1 + depth_of(policy));
  return depth;
}

Policy::Rule by_names(std::vector<std::pair<std::string, Policy>> entries,
                      std::optional<Policy> otherwise, bool is_by_position) {
  const size_t depth = depth_over(entries, otherwise);
  NameRule rule{std::move(entries), std::move(otherwise), is_by_position};
  for (const std::string& name : std::views::keys(rule.entries)) {
    if (!is_utf8(name)) throw Error("a name in a policy must be UTF-8");
    if (name.find_first_of(kGlobCharacters) != std::string::npos)
      rule.globs.push_back(rule.exact.size());
    if (!rule.exact.try_emplace(name, rule.exact.size()).second)
      throw Error("a policy names " + quote(name) + " twice");
  }
  return {std::move(rule), depth};
}

Policy::Rule by_positions(std::vector<Policy> policies, std::optional<Policy> otherwise) {
  std::vector<std::pair<std::string, Policy>> entries;
  entries.reserve(policies.size());
  for (Policy& policy : policies)
    entries.emplace_back(std::to_string(entries.size()), std::move(policy));
  return by_names(std::move(entries), std::move(otherwise), /*is_by_position=*/true);
}

Policy::Rule at_indices(Positions positions, std::string_view codec) {
  Recipe recipe = parse_recipe(codec);
  if (!recipe.is_named() || recipe.selection != Selection::kAll)
    choose("value codec", codec, codec_names());
  check_ascending(positions);
  recipe.selection = Selection::kIndices;
  recipe.indices = std::make_shared<const Positions>(std::move(positions));
  return {std::move(recipe)};
}

// Follows a policy down for one tensor.
class PolicyWalk {
 public:
  PolicyWalk(const Tensor& tensor, std::optional<Role> role, std::optional<size_t> position)
      : tensor_(tensor), role_(role), position_(position) {}

  Recipe from(const Policy& policy) { return std::visit(*this, policy.rule().choice); }

  // Whether the tensor was picked by its role or its own name, rather than by a glob.
  bool is_singled_out() const { return is_singled_out_; }

  Recipe operator()(Recipe recipe) const {
    const size_t star = recipe.owner.find('*');
    if (stem_ && star != std::string::npos) recipe.owner.replace(star, 1, *stem_);
    return recipe;
  }

  Recipe operator()(const SizeRule& rule) {
    return from(tensor_.size() < rule.threshold ? rule.less : rule.greater_equal);
  }

  Recipe operator()(const RoleRule& rule) {
    const auto found = role_ ? rule.roles.find(*role_) : rule.roles.end();
    if (found == rule.roles.end()) return from(rule.otherwise);
    is_singled_out_ = true;
    return from(found->second);
  }

  Recipe operator()(const NameRule& rule) {
    if (const std::optional<size_t> found = find(rule)) {
      is_singled_out_ |= rule.is_by_position || rule.entries[*found].first == tensor_.name;
      return from(rule.entries[*found].second);
    }
    if (rule.otherwise) return from(*rule.otherwise);
    throw Error(
        "the policy has no entry for tensor " + quote(tensor_.name) +
        (rule.is_by_position ? " in its list of " + std::to_string(rule.entries.size()) : "") +
        "; add one, or give a default");
  }

 private:
  std::optional<size_t> find(const NameRule& rule) {
    if (rule.is_by_position) return position_ < rule.entries.size() ? position_ : std::nullopt;
    const std::string& name = tensor_.name;
    if (const auto found = rule.exact.find(name); found != rule.exact.end()) return found->second;
    for (const size_t index : rule.globs) {
      const std::string& glob = rule.entries[index].first;
      if (fnmatch(glob.c_str(), name.c_str(), FNM_NOESCAPE) != 0) continue;
      const size_t star = glob.find_first_of(kGlobCharacters);
      if (glob[star] == '*' && glob.find_last_of(kGlobCharacters) == star &&
          name.size() + 1 >= glob.size()) {
        stem_ = name.substr(star, name.size() + 1 - glob.size());
      }
      return index;
    }
    return std::nullopt;
  }

  const Tensor& tensor_;
  std::optional<Role> role_;
  std::optional<size_t> position_;
  bool is_singled_out_ = false;
  std::optional<std::string> stem_;  // what the one star of a glob stood for
};

// Whether the recipe's codes are smaller than the dtype, or are hivemind's for float16.
bool suits(const Recipe& recipe, DType dtype) {
  return recipe.codec_row().value_codec().code_size(dtype) < size_of(dtype) ||
         (dtype == DType::kFloat16 && recipe.variant == Variant::kUpstream);
}

Policy::Rule automatic_rule() { return {}; }

}  // namespace

std::vector<std::string_view> codec_names() {
  std::vector<std::string_view> names;
  for (const CodecRow& row : codec_table()) {
    if (row.has_selection() && !row.is_sparse) names.push_back(row.name);
  }
  return names;
}

Policy::Policy(std::string_view recipe) : Policy(Rule{parse_recipe(recipe)}) {}

Policy::Policy(Rule rule) : rule_(std::make_shared<const Rule>(std::move(rule))) {
  if (rule_->depth > kMaxPolicyDepth)
    throw Error("policies nest at most " + std::to_string(kMaxPolicyDepth) + " deep");
}

const Policy::Rule& Policy::rule() const {
  return rule_ ? *rule_ : Constant<automatic_rule>::get();
}

Choice Policy::choose(const Tensor& tensor, std::optional<Role> role,
                      std::optional<size_t> position) const {
  if (!is_possible(tensor.dtype, tensor.shape))
    throw Error("tensor " + quote(tensor.name) + " has too many axes or elements");
  const Recipe recipe = PolicyWalk(tensor, role, position).from(*this);
  const DType dtype = value_type(tensor.dtype);
  if (!recipe.is_named() || recipe.is_raw_whole()) return {recipe.text};
  if (!is_float(dtype)) return {"lossless"};
  if (recipe.selection == Selection::kAll && !suits(recipe, dtype)) return {"raw"};

  const size_t code_size =
      std::min(recipe.codec_row().value_codec().code_size(dtype), size_of(dtype));
  double ratio = static_cast<double>(code_size) / static_cast<double>(size_of(dtype));
  if (recipe.selection == Selection::kTopK &&
      (tensor.shape.size() > 1 || !recipe.top_k.is_for_matrices)) {
    ratio *= recipe.top_k.share_is_dropped ? 1 - recipe.top_k.share : recipe.top_k.share;
  } else if (recipe.indices) {
    ratio *= static_cast<double>(recipe.indices->size()) /
             static_cast<double>(std::max<uint64_t>(tensor.size(), 1));
  }
  return {(recipe.indices ? "indices+" : "") + recipe.text, ratio};
}

BySize::BySize(uint64_t threshold, const Policy& less, const Policy& greater_equal)
    : Policy(Rule{SizeRule{threshold, less, greater_equal},
                  1 + std::max(depth_of(less), depth_of(greater_equal))}) {}

ByRole::ByRole(const std::map<Role, Policy>& roles, Policy otherwise)
    : Policy(Rule{RoleRule{roles, otherwise}, depth_over(roles, otherwise)}) {}

ByName::ByName(std::vector<std::pair<std::string, Policy>> names, std::optional<Policy> otherwise)
    : Policy(by_names(std::move(names), std::move(otherwise), /*is_by_position=*/false)) {}

ByPosition::ByPosition(std::vector<Policy> policies, std::optional<Policy> otherwise)
    : Policy(by_positions(std::move(policies), std::move(otherwise))) {}

Indices::Indices(std::vector<uint64_t> positions, std::string_view codec)
    : Policy(at_indices(std::move(positions), codec)) {}

Recipe recipe_for(const Policy& policy, const Entry& entry, size_t position,
                  bool is_optimizer_state) {
  const Tensor& tensor = entry.tensor;
  if (tensor.positions)
    return {.text = "sparse",
            .codec = CodecId::kSparse,
            .selection = Selection::kIndices,
            .indices = tensor.positions};
  PolicyWalk walk(tensor, entry.role, position);
  Recipe recipe = walk.from(policy);
  const bool must_be_exact =
      !is_float(value_type(tensor.dtype)) || tensor.shape.empty() ||
      ((is_optimizer_state || entry.is_statistic()) && !walk.is_singled_out());
  if (must_be_exact && recipe.is_named() && !recipe.is_raw_whole()) return parse_recipe("lossless");
  if (recipe.indices && !recipe.indices->empty() && recipe.indices->back() >= tensor.size()) {
    throw Error("index " + std::to_string(recipe.indices->back()) + " lies outside tensor " +
                quote(tensor.name) + ", which has " + std::to_string(tensor.size()) + " elements");
  }
  if (recipe.top_k.is_for_matrices && tensor.shape.size() < 2) recipe.selection = Selection::kAll;
  return recipe;
}

const CodecRow& codec_for(const Recipe& recipe, const Layout& layout) {
  const CodecRow& row = recipe.codec_row();
  if (!row.is_lossy) return row;
  const bool expands = row.value_codec().size(layout) >= layout.count * size_of(layout.dtype);
  return suits(recipe, layout.dtype) && (layout.is_upstream() || !expands)
             ? row
             : find_codec(CodecId::kRaw);
}

}  // namespace shoestring
