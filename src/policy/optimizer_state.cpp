#include "policy/optimizer_state.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/names.h"
#include "shoestring/checkpoint.h"

namespace shoestring {
namespace {

struct Word {
  std::string_view text;
  StateKind kind;
  bool is_unmistakable;  // and so counts outside an optimizer's part of the checkpoint too
};

// From torch, transformers, timm, DeepSpeed, Megatron, optax, Keras and shoestring's Shampoo.
constexpr auto kWords = std::to_array<Word>({
    {"exp_avg", StateKind::kFirstMoment, true},
    {"exp_avg_slow", StateKind::kFirstMoment, true},
    {"momentum_buffer", StateKind::kFirstMoment, true},
    {"momentum", StateKind::kFirstMoment, false},
    {"moment1", StateKind::kFirstMoment, false},
    {"mean", StateKind::kFirstMoment, false},
    {"mu", StateKind::kFirstMoment, false},
    {"m", StateKind::kFirstMoment, false},
    {"exp_avg_sq", StateKind::kSecondMoment, true},
    {"exp_avg_sq_row", StateKind::kSecondMoment, true},
    {"exp_avg_sq_col", StateKind::kSecondMoment, true},
    {"exp_avg_var", StateKind::kSecondMoment, true},
    {"max_exp_avg_sq", StateKind::kSecondMoment, true},
    {"square_avg", StateKind::kSecondMoment, true},
    {"exp_inf", StateKind::kSecondMoment, true},
    {"acc_delta", StateKind::kSecondMoment, true},
    {"graft_square", StateKind::kSecondMoment, true},
    {"rotated_square", StateKind::kSecondMoment, true},
    {"row_var", StateKind::kSecondMoment, false},
    {"col_var", StateKind::kSecondMoment, false},
    {"variance", StateKind::kSecondMoment, false},
    {"velocity", StateKind::kSecondMoment, false},
    {"moment2", StateKind::kSecondMoment, false},
    {"sum", StateKind::kSecondMoment, false},
    {"nu", StateKind::kSecondMoment, false},
    {"v", StateKind::kSecondMoment, false},
    {"single_partition_of_fp32_groups", StateKind::kNone, false},
    {"fp32_flat_groups", StateKind::kNone, false},
    {"fp32_from_fp16_params", StateKind::kNone, false},
    {"master_param", StateKind::kNone, false},
    {"param", StateKind::kNone, false},
    {"params", StateKind::kNone, false},
});

bool is_number(std::string_view part) {
  return !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
}

// "optim", "G_optimizer" and "optim_states" do, but not "optimized" or "optimum".
bool names_an_optimizer(std::string_view part) {
  return mentions(part, {"optim_", "optimizer", "optimiser", "_optims_", "_opt_state"});
}

// Where the parts begin that an optimizer chose, or the end. A name may start with a file's path.
// Then the folders say nothing, and nor does a file that is named for the model too.
size_t find_state(std::span<const std::string_view> parts) {
  constexpr std::array<std::string_view, 8> kExtensions = {"pt",  "pth", "bin", "ckpt",
                                                           "tar", "npz", "npy", "safetensors"};
  const auto follows = [&](size_t i, char mark) { return *(parts[i].data() - 1) == mark; };
  size_t first = 0;
  for (size_t i = 1; i + 1 < parts.size(); ++i) {
    if (!follows(i, '.') || !follows(i + 1, '/') || std::ranges::count(kExtensions, parts[i]) == 0)
      continue;
    size_t stem = i - 1;
    while (stem > 0 && follows(stem, '.')) --stem;
    first = parts[stem].find("model") == std::string_view::npos ? stem : i + 1;
  }
  for (size_t i = first; i + 1 < parts.size(); ++i) {
    const bool is_torchs = parts[i] == "state" && is_number(parts[i + 1]) && follows(i + 1, '/') &&
                           i + 2 < parts.size();
    if (is_torchs || names_an_optimizer(parts[i])) return i + 1;
  }
  return parts.size();
}

}  // namespace

StateKind classify_state(std::string_view name) {
  const std::vector<std::string_view> parts = split_name(name);
  const size_t inside = find_state(parts);
  // torch puts the kind last, and optax before the parameter's own name. A shard's offsets follow.
  const size_t last = split_name(name.substr(0, name.rfind('@'))).size() - 1;
  for (size_t i = last + 1; i-- > 0;) {
    const auto* word = std::ranges::find(kWords, parts[i], &Word::text);
    if (word == kWords.end()) continue;
    const bool is_optax = i >= 2 && is_number(parts[i - 1]) && parts[i - 2] == "opt_state";
    const bool is_placed = i == last || is_optax || word->kind == StateKind::kNone;
    if (word->is_unmistakable || (i >= inside && is_placed)) return word->kind;
  }
  return inside < parts.size() ? StateKind::kOther : StateKind::kNone;
}

bool is_optimizer_state(std::string_view name) { return classify_state(name) != StateKind::kNone; }

}  // namespace shoestring
