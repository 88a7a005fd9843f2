#include "decode/recognize.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <string_view>

#include "base/names.h"
#include "base/overlap.h"

namespace shoestring {
namespace {

using Groups = std::vector<std::vector<size_t>>;

// For each group of tied slots, the one member that the sender's base had, or kAll.
using Kept = std::vector<size_t>;
constexpr size_t kAll = SIZE_MAX;

// These bound what a wrong base costs, beyond the few guesses that are always made.
constexpr size_t kMostGuesses = 128;
constexpr size_t kMostNamesTried = 1 << 15;

// Tensors that lie apart and are equal may be a tie that was cloned, or a target network that has
// just been copied. Models tie an embedding to a head, so the names tell.
bool may_be_tied(const IndexedBase& base, const std::vector<size_t>& group) {
  const auto is_same = [&](size_t slot) { return is_same_view(base[group[0]], base[slot]); };
  const auto is_named_so = [&](size_t slot) {
    constexpr std::array<std::string_view, 5> kWords = {"emb", "wte", "shared", "head", "decoder"};
    const std::string& name = base[slot].name;
    return std::ranges::any_of(kWords, [&](auto word) { return name.find(word) != name.npos; });
  };
  // Copies of one layer differ in their first parts alone.
  const auto layer_of = [&](size_t slot) {
    std::vector<std::string_view> parts = split_name(base[slot].name);
    parts.erase(parts.begin(), parts.end() - std::min<ptrdiff_t>(std::ssize(parts), 2));
    return parts;
  };
  const auto is_other_layer = [&](size_t slot) { return layer_of(slot) != layer_of(group[0]); };
  return std::ranges::all_of(group, is_same) ||
         (std::ranges::any_of(group, is_named_so) && std::ranges::any_of(group, is_other_layer));
}

// The likeliest first.
std::vector<Kept> guess_kept(const IndexedBase& base, const Groups& groups, size_t most) {
  std::vector<Kept> guesses{Kept(groups.size(), kAll)};
  if (groups.empty()) return guesses;

  // Savers keep the same member of every group: the first or the last, as given or by name.
  using Pick = size_t (*)(const std::vector<size_t>&);
  constexpr std::array<Pick, 4> kPicks = {
      [](const auto& group) { return group.front(); },
      [](const auto& group) { return group.back(); },
      [](const auto& group) { return std::ranges::min(group); },
      [](const auto& group) { return std::ranges::max(group); }};
  for (const bool takes_copies : {false, true}) {
    for (const Pick pick : kPicks) {
      Kept& kept = guesses.emplace_back();
      for (const std::vector<size_t>& group : groups) {
        const bool is_tied = takes_copies || is_same_view(base[group[0]], base[group[1]]);
        kept.push_back(is_tied ? pick(group) : kAll);
      }
    }
  }

  // Then all combinations, in which the first group varies fastest.
  for (size_t number = 1; guesses.size() < most; ++number) {
    Kept kept;
    size_t rest = number;
    for (const std::vector<size_t>& group : groups) {
      const size_t digit = rest % (group.size() + 1);
      kept.push_back(digit == 0 ? kAll : group[digit - 1]);
      rest /= group.size() + 1;
    }
    if (rest != 0) break;
    guesses.push_back(std::move(kept));
  }
  return guesses;
}

class Search {
 public:
  Search(const Header& header, const IndexedBase& base) : header_(header), base_(base) {}

  Recognition run() && {
    SendersBase same;
    for (size_t slot = 0; slot < base_.size(); ++slot)
      same.slots.push_back({base_[slot].name, slot});
    const bool is_list = base_.tensors().is_list;
    if (base_.id() == header_.base) return {std::move(same)};
    result_.has_same_layout = header_.is_list == is_list && has_senders_layout(base_.id());
    if (header_.is_list) {
      try_as_list();
    } else if (!fits_with_numbers() && !is_list) {
      try_with_other_names();
    }
    return std::move(result_);
  }

 private:
  bool has_senders_layout(const BaseId& id) const {
    return header_.base && id.layout == header_.base->layout;
  }

  bool fits(SendersBase candidate) {
    if (!header_.is_list) std::ranges::sort(candidate.slots, {}, &NamedSlot::name);
    const BaseId id = base_.identify(candidate.slots, header_.is_list);
    result_.has_same_layout = result_.has_same_layout || has_senders_layout(id);
    if (id == header_.base) result_.found = std::move(candidate);
    return result_.found.has_value();
  }

  // In the order given, or in that of the numbers at the ends of their names.
  void try_as_list() {
    std::vector<size_t> slots(base_.size());
    std::iota(slots.begin(), slots.end(), 0);
    const auto fits_in_order = [&](const auto& key) {
      std::ranges::stable_sort(slots, {}, key);
      SendersBase list;
      for (const size_t slot : slots)
        list.slots.push_back({std::to_string(list.slots.size()), slot});
      return fits(std::move(list));
    };
    if (fits_in_order([&](size_t slot) { return base_[slot].name.size(); })) return;
    fits_in_order([&](size_t slot) { return base_.position(slot); });
  }

  // As a saved list's are named, by `np.savez` among others.
  bool fits_with_numbers() {
    for (const char* prefix : {"", "arr_"}) {
      SendersBase named;
      for (size_t slot = 0; slot < base_.size(); ++slot) {
        const std::string& name = base_[slot].name;
        const std::string number = name.substr(name.starts_with("arr_") ? 4 : 0);
        if (number.find_first_not_of("0123456789") != std::string::npos) return false;
        named.slots.push_back({prefix + number, slot});
      }
      if (fits(std::move(named))) return true;
    }
    return false;
  }

  void try_with_other_names() {
    // The first release counted extra state as it does any tensor.
    SendersBase all;
    for (size_t slot = 0; slot < base_.tensors().items.size(); ++slot)
      all.slots.push_back({base_[slot].name, slot});
    if (all.slots.size() > base_.size() && fits(std::move(all))) return;

    constexpr std::array<std::string_view, 5> kPrefixes = {
        "", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."};
    Groups groups = base_.ties();
    std::erase_if(groups, [&](const auto& group) { return !may_be_tied(base_, group); });
    std::ranges::stable_sort(groups, std::greater(),
                             [&](const auto& group) { return base_[group[0]].nbytes(); });
    size_t names = base_.size() + 1;
    for (const std::vector<std::string>& group : header_.ties) names += group.size();
    const size_t most = std::min(kMostGuesses, kMostNamesTried / names);
    for (const Kept& kept : guess_kept(base_, groups, most)) {
      const SendersBase own = keeping(groups, kept);
      if (fits(with_senders_ties(own))) return;
      for (const std::string_view prefix : kPrefixes) {
        SendersBase wrapped = own;
        for (NamedSlot& slot : wrapped.slots)
          slot.name = std::string(prefix) + strip_wrappers(slot.name);
        if (fits(with_senders_ties(std::move(wrapped)))) return;
      }
    }
  }

  SendersBase keeping(const Groups& groups, const Kept& kept) const {
    SendersBase candidate;
    std::vector<bool> is_dropped(base_.size());
    for (size_t i = 0; i < groups.size(); ++i) {
      for (const size_t slot : groups[i]) {
        is_dropped[slot] = kept[i] != kAll && slot != kept[i];
        if (is_dropped[slot]) candidate.followers.push_back({slot, kept[i]});
      }
    }
    for (size_t slot = 0; slot < base_.size(); ++slot) {
      if (!is_dropped[slot]) candidate.slots.push_back({base_[slot].name, slot});
    }
    return candidate;
  }

  // Adds the names that the packet says are tied to one that is here.
  SendersBase with_senders_ties(SendersBase candidate) const {
    if (header_.ties.empty()) return candidate;
    NameIndex known;
    for (const auto& [name, slot] : candidate.slots) known.emplace(name, slot);
    for (const std::vector<std::string>& group : header_.ties) {
      const auto here =
          std::ranges::find_if(group, [&](auto& name) { return known.contains(name); });
      if (here == group.end()) continue;
      const size_t slot = known.at(*here);
      for (const std::string& name : group) {
        if (known.emplace(name, slot).second) candidate.slots.push_back({name, slot});
      }
    }
    return candidate;
  }

  const Header& header_;
  const IndexedBase& base_;
  Recognition result_;
};

}  // namespace

Recognition recognize(const Header& header, const IndexedBase& base) {
  return Search(header, base).run();
}

}  // namespace shoestring
