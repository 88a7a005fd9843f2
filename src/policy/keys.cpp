#include <fnmatch.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "base/text.h"
#include "policy/rule.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// A branch may hang in a policy many times over, and is looked at once.
void collect(const Policy& policy, std::set<const Policy::Rule*>& seen,
             std::vector<const NameRule*>& found) {
  const Policy::Rule& rule = policy.rule();
  if (!seen.insert(&rule).second) return;
  if (const auto* size = std::get_if<SizeRule>(&rule.choice)) {
    collect(size->less, seen, found);
    collect(size->greater_equal, seen, found);
  } else if (const auto* role = std::get_if<RoleRule>(&rule.choice)) {
    for (const Policy& branch : std::views::values(role->roles)) collect(branch, seen, found);
    collect(role->otherwise, seen, found);
  } else if (const auto* name = std::get_if<NameRule>(&rule.choice)) {
    found.push_back(name);
    for (const Policy& branch : std::views::values(name->entries)) collect(branch, seen, found);
    if (name->otherwise) collect(*name->otherwise, seen, found);
  }
}

}  // namespace

void check_keys(const Policy& policy, const std::function<std::vector<Tensor>()>& list_tensors) {
  std::set<const Policy::Rule*> seen;
  std::vector<const NameRule*> rules;
  collect(policy, seen, rules);
  if (rules.empty()) return;
  std::set<std::string> names;
  for (const Tensor& tensor : list_tensors()) names.insert(tensor.name);
  for (const NameRule* rule : rules) {
    if (rule->is_by_position && rule->entries.size() > names.size()) {
      throw Error("the policy has a list of " + std::to_string(rule->entries.size()) +
                  ", but there are only " + std::to_string(names.size()) + " tensors");
    }
    for (const std::string& key : std::views::keys(rule->entries)) {
      const auto matches = [&](const std::string& name) {
        return fnmatch(key.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
      };
      if (rule->is_by_position || names.contains(key) || std::ranges::any_of(names, matches))
        continue;
      throw Error("unknown name: the policy mentions " + quote(key) + ", which matches no tensor");
    }
  }
}

}  // namespace shoestring
