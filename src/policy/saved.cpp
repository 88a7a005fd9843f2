#include "policy/saved.h"

#include <utility>

#include "base/text.h"
#include "packet/fields.h"
#include "policy/rule.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

enum Tag : uint8_t { kRecipe, kIndices, kSize, kRole, kName, kPosition };

struct Writer {
  void operator()(const Recipe& recipe) const {
    out.byte(recipe.indices ? kIndices : kRecipe);
    out.text(recipe.text);
    if (!recipe.indices) return;
    out.varint(recipe.indices->size());
    uint64_t last = 0;
    for (const uint64_t index : *recipe.indices) out.varint(index - std::exchange(last, index));
  }

  void operator()(const SizeRule& rule) const {
    out.byte(kSize);
    out.varint(rule.threshold);
    write_policy(out, rule.less);
    write_policy(out, rule.greater_equal);
  }

  void operator()(const RoleRule& rule) const {
    out.byte(kRole);
    out.varint(rule.roles.size());
    for (const auto& [role, policy] : rule.roles) {
      out.varint(static_cast<uint64_t>(role));
      write_policy(out, policy);
    }
    write_policy(out, rule.otherwise);
  }

  void operator()(const NameRule& rule) const {
    out.byte(rule.is_by_position ? kPosition : kName);
    out.varint(rule.entries.size());
    for (const auto& [name, policy] : rule.entries) {
      if (!rule.is_by_position) out.text(name);
      write_policy(out, policy);
    }
    out.byte(rule.otherwise ? 1 : 0);
    if (rule.otherwise) write_policy(out, *rule.otherwise);
  }

  ByteWriter& out;
};

// What would be a caller's mistake is damage in a saved state.
template <class Make>
Policy well_formed(const Make& make) {
  try {
    return make();
  } catch (const Error& error) {
    throw_malformed(error.what());
  }
}

class Reader {
 public:
  Reader(ByteReader& in, size_t depth) : in_(in), depth_(depth) {
    if (depth > kMaxPolicyDepth) throw_malformed("a policy nests too deeply");
  }

  Policy read() {
    switch (in_.byte()) {
      case kRecipe:
        return {recipe()};
      case kIndices:
        return indices();
      case kSize:
        return BySize{in_.varint(), inner(), inner()};
      case kRole:
        return by_role();
      case kName:
        return by_name();
      case kPosition:
        return by_position();
      default:
        throw_newer("a further kind of policy");
    }
  }

 private:
  Policy inner() { return Reader(in_, depth_ + 1).read(); }
  std::optional<Policy> any_inner() {
    return in_.byte() != 0 ? std::optional(inner()) : std::nullopt;
  }

  std::string recipe() {
    std::string text = in_.text();
    try {
      static_cast<void>(Policy(text));
    } catch (const Error&) {
      throw_newer("the recipe " + quote(text));
    }
    return text;
  }

  Policy indices() {
    const std::string codec = recipe();
    Positions positions(in_.count());
    uint64_t last = 0;
    for (uint64_t& position : positions) position = last += in_.varint();
    return well_formed([&] { return Indices(std::move(positions), codec); });
  }

  Policy by_role() {
    std::map<Role, Policy> roles;
    for (size_t left = in_.count(); left > 0; --left) {
      const Role role = read_role(in_.varint());
      roles[role] = inner();
    }
    return ByRole(roles, inner());
  }

  Policy by_name() {
    std::vector<std::pair<std::string, Policy>> entries;
    for (size_t left = in_.count(); left > 0; --left) {
      std::string name = in_.text();
      entries.emplace_back(std::move(name), inner());
    }
    const std::optional<Policy> otherwise = any_inner();
    return well_formed([&] { return ByName(std::move(entries), otherwise); });
  }

  Policy by_position() {
    std::vector<Policy> entries;
    for (size_t left = in_.count(); left > 0; --left) entries.push_back(inner());
    return ByPosition(std::move(entries), any_inner());
  }

  ByteReader& in_;
  size_t depth_;
};

}  // namespace

void write_policy(ByteWriter& out, const Policy& policy) {
  std::visit(Writer{out}, policy.rule().choice);
}

Policy read_policy(ByteReader& in) { return Reader(in, 0).read(); }

}  // namespace shoestring
