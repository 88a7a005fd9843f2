// recipe = [selection "+"] codec | selection.  Each is a word, with any arguments in parentheses.
#include "policy/recipe.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <vector>

#include "base/text.h"
#include "shoestring/error.h"
#include "shoestring/policy.h"

namespace shoestring {
namespace {

constexpr std::array<std::string_view, 3> kSelections = {"topk", "nonzero", "like"};

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Recipe parse() {
    recipe_.text = text_;
    const std::string_view first = word();
    if (std::ranges::count(kSelections, first) == 0) {
      codec(first, /*is_first=*/true);
    } else {
      selection(first);
      recipe_.codec = CodecId::kRaw;
      if (take('+')) codec(word(), /*is_first=*/false);
    }
    skip_spaces();
    if (next_ != text_.size()) fail("expected the end; a recipe is a codec, or selection+codec");
    return recipe_;
  }

  size_t place() const { return start_; }

 private:
  void selection(std::string_view name) {
    if (name == "nonzero") {
      recipe_.selection = Selection::kNonzero;
    } else if (name == "like") {
      recipe_.selection = Selection::kLike;
      recipe_.owner = bracketed_name();
    } else {
      recipe_.selection = Selection::kTopK;
      top_k();
    }
  }

  void top_k() {
    TopK& rule = recipe_.top_k;
    expect('(', "and the share to keep, as in topk(0.01) or topk(drop=0.99)");
    rule.share_is_dropped = text_.substr(skip_spaces()).starts_with("drop");
    if (rule.share_is_dropped) {
      next_ += 4;
      expect('=', "as in topk(drop=0.99)");
    }
    rule.share = number();
    const bool is_share = rule.share >= 0 && rule.share <= 1;
    if (!is_share || rule.share == (rule.share_is_dropped ? 1 : 0)) {
      fail(rule.share_is_dropped ? "the share to drop must be at least 0 and under 1"
                                 : "the share to keep must be above 0 and at most 1");
    }
    constexpr std::array<std::string_view, 3> kOptions = {"global", "matrices", "upstream"};
    const std::array flags = {&rule.is_global, &rule.is_for_matrices, &rule.is_upstream};
    while (take(',')) *flags[choose("option of topk", word(), kOptions)] = true;
    expect(')', "or a comma");
  }

  void codec(std::string_view name, bool is_first) {
    std::vector<std::string_view> names = codec_names();
    if (is_first) {
      names.insert(names.begin(), {"auto", "lossless"});
      names.insert(names.end(), kSelections.begin(), kSelections.end());
    }
    choose(is_first ? "codec or selection" : "value codec", name, names);
    const CodecRow& row = find_codec(name);
    recipe_.codec = row.id;
    if (!take('(')) return;

    std::vector<std::string_view> options;
    for (const auto& [variant, option] :
         {std::pair(Variant::kUpstream, "upstream"), {Variant::kScaled, "scaled"}}) {
      if (row.value_codec != nullptr && row.value_codec().has(variant))
        options.emplace_back(option);
    }
    if (options.empty()) fail(std::string(name) + " has no options");
    const size_t option = choose("option of " + std::string(name), word(), options);
    recipe_.variant = options[option] == "scaled" ? Variant::kScaled : Variant::kUpstream;
    expect(')', "after the one option");
  }

  // Up to the parenthesis that matches.
  std::string bracketed_name() {
    expect('(', "and a tensor's name, as in like(fc.weight)");
    const size_t first = next_;
    for (int depth = 1; next_ < text_.size(); ++next_) {
      depth += (text_[next_] == '(' ? 1 : 0) - (text_[next_] == ')' ? 1 : 0);
      if (depth == 0) break;
    }
    std::string name(text_.substr(first, next_ - first));
    name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
    expect(')', "after the name");
    return name;
  }

  std::string_view word() {
    next_ = std::min(text_.find_first_of("(),+ \t\n", skip_spaces()), text_.size());
    return text_.substr(start_, next_ - start_);
  }

  double number() {
    double value = 0;
    const auto [end, error] =
        std::from_chars(text_.data() + skip_spaces(), text_.data() + text_.size(), value);
    if (error != std::errc()) fail("expected a share, such as 0.01");
    next_ = static_cast<size_t>(end - text_.data());
    return value;
  }

  size_t skip_spaces() {
    return start_ = next_ = std::min(text_.find_first_not_of(" \t\n", next_), text_.size());
  }

  bool take(char wanted) {
    const bool is_there = text_.substr(skip_spaces()).starts_with(wanted);
    if (is_there) ++next_;
    return is_there;
  }

  void expect(char wanted, const std::string& hint) {
    if (!take(wanted)) fail(std::string("expected '") + wanted + "' " + hint);
  }

  [[noreturn]] static void fail(const std::string& why) { throw Error(why); }

  std::string_view text_;
  size_t start_ = 0;  // of what was looked at last
  size_t next_ = 0;
  Recipe recipe_;
};

}  // namespace

size_t TopK::kept_of(size_t count) const {
  const double part = static_cast<double>(count) * share;
  // 100 times 0.07 is a hair over 7.
  return share_is_dropped ? count - static_cast<size_t>(part)
                          : static_cast<size_t>(std::ceil(part * (1 - 1e-14)));
}

Recipe parse_recipe(std::string_view text) {
  if (!is_utf8(text)) throw Error("a recipe must be UTF-8");
  Parser parser(text);
  try {
    return parser.parse();
  } catch (const Error& error) {
    throw Error("recipe " + quote(text) + ", column " + std::to_string(parser.place() + 1) + ": " +
                error.what());
  }
}

void check_ascending(std::span<const uint64_t> indices) {
  const auto fault = std::ranges::adjacent_find(indices, std::greater_equal());
  if (fault == indices.end()) return;
  throw Error("indices must ascend strictly, but " + std::to_string(fault[1]) + " follows " +
              std::to_string(fault[0]));
}

}  // namespace shoestring
