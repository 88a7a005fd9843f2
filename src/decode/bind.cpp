#include "decode/bind.h"

#include <algorithm>
#include <map>

#include "base/names.h"
#include "base/resizing.h"
#include "base/text.h"
#include "decode/mismatch.h"
#include "decode/recognize.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

void bind_twin(ReadEntry& entry, const IndexedBase& base, size_t slot) {
  const Tensor& twin = base[slot];
  if (entry.whole_shape &&
      (entry.tensor.dtype != twin.dtype || entry.whole_shape->size() != twin.shape.size())) {
    throw_malformed("a resized tensor has another dtype or other axes than its twin");
  }
  entry.slot = slot;
  entry.tensor.dtype = twin.dtype;
  entry.tensor.shape =
      entry.whole_shape ? common_shape(*entry.whole_shape, twin.shape) : twin.shape;
  entry.reference.base = Values(entry.whole_shape ? crop(twin, entry.tensor.shape) : twin);
}

void bind_rims(std::vector<ReadEntry>& entries) {
  for (size_t i = 0; i < entries.size(); ++i) {
    const ReadEntry& entry = entries[i];
    const uint64_t rim = entry.whole_shape ? entry.whole().size() - entry.tensor.size() : 0;
    if ((i + 1 < entries.size() && entries[i + 1].is_rim) != (rim != 0))
      throw_malformed("a tensor has a rim only if it has grown, and then always");
    if (rim != 0) entries[i + 1].tensor = {entry.tensor.name, entry.tensor.dtype, {rim}};
  }
}

// Extra state travels without its twin, but those who write to the base or average need to know it.
void bind_extra_state(ReadEntry& entry, const IndexedBase& base, bool takes_name) {
  const std::optional<size_t> slot = base.find(entry.tensor.name);
  if (!slot) return;
  if (takes_name) entry.tensor.name = base[*slot].name;
  if (!have_same_layout(entry.tensor, base[*slot]) || entry.codec_row().is_sparse) return;
  bind_twin(entry, base, *slot);
  entry.domain.ignores_base = true;
}

// Each follower becomes what its leader does.
void add_followers(Packet& packet, const IndexedBase& base, const SendersBase& senders) {
  std::map<size_t, size_t> leaders;
  for (const auto [slot, leader] : senders.followers) leaders.emplace(slot, leader);
  std::map<size_t, size_t> entry_by_slot;
  for (size_t i = 0; i < packet.entries.size(); ++i) {
    ReadEntry& entry = packet.entries[i];
    // The sender's model may have had the name that its base lacked.
    const auto own =
        entry.has_own_name || !entry.slot ? base.find(entry.tensor.name) : std::nullopt;
    if (const auto found = own ? leaders.find(*own) : leaders.end(); found != leaders.end()) {
      if (entry.slot == found->second) entry.slot = own;
      leaders.erase(found);
    } else if (entry.slot && !entry.whole_shape && !entry.codec_row().is_sparse) {
      entry_by_slot.emplace(*entry.slot, i);
    }
  }
  for (const auto& [slot, leader] : leaders) {
    const auto found = entry_by_slot.find(leader);
    if (found == entry_by_slot.end()) continue;
    ReadEntry follower = packet.entries[found->second];
    follower.tied_to = follower.tied_to.value_or(found->second);
    follower.tensor.name = base[slot].name;
    follower.nbytes = 0;
    bind_twin(follower, base, slot);
    packet.entries.push_back(std::move(follower));
  }
}

void mark_repeats(Packet& packet, const IndexedBase& base) {
  std::vector<std::optional<size_t>> firsts(base.tensors().items.size());
  for (size_t i = 0; i < packet.entries.size(); ++i) {
    ReadEntry& entry = packet.entries[i];
    if (!entry.slot) continue;
    entry.repeats = firsts[*entry.slot];
    if (!entry.repeats) firsts[*entry.slot] = i;
  }
}

void bind_entries(Packet& packet, const IndexedBase& base, const SendersBase& senders,
                  Names names) {
  const bool takes_names =
      names == Names::kReceivers && !packet.header.is_list && !base.tensors().is_list;
  for (ReadEntry& entry : packet.entries) {
    if (!entry.slot) {
      if (is_extra_state(entry.tensor.name)) bind_extra_state(entry, base, takes_names);
      continue;
    }
    if (*entry.slot >= senders.slots.size())
      throw_malformed("an entry refers to no tensor of the base");
    const auto& [name, slot] = senders.slots[*entry.slot];
    if (!entry.has_own_name) {
      const std::string& here = base[slot].name;
      const bool is_rewrapped =
          takes_names && name != here && strip_wrappers(name) == strip_wrappers(here);
      entry.tensor.name = is_rewrapped ? here : name;
    }
    bind_twin(entry, base, slot);
  }
  bind_rims(packet.entries);
  if (takes_names && !senders.followers.empty()) add_followers(packet, base, senders);
  check_entries(packet);
  mark_repeats(packet, base);
}

}  // namespace

void bind_base(Packet& packet, const IndexedBase* base, Names names) {
  const std::optional<BaseId>& wanted = packet.header.base;
  if (!wanted) return;
  const std::string hint = "give the base that it was packed against, whose fingerprint is " +
                           describe_fingerprint(wanted->fingerprint);
  if (!base) throw WrongBase("the packet holds differences and needs a base; " + hint);
  if (base->id() == wanted && packet.header.is_list != base->tensors().is_list)
    throw_malformed("a list has a named base");

  const Recognition recognition = recognize(packet.header, *base);
  if (recognition.found) {
    bind_entries(packet, *base, *recognition.found, names);
    return;
  }
  const std::optional<std::string> difference = find_difference(packet, *base);
  throw WrongBase(std::string("wrong base: its ") +
                  (recognition.has_same_layout ? "values" : "names, dtypes or shapes") +
                  " are not those that the packet expects" +
                  (difference ? ": " + *difference : "") + "; " + hint);
}

void check_repeat(const Packet& packet, size_t entry) {
  const size_t first = packet.entries[entry].repeats.value_or(entry);
  if (are_alike(packet, first, entry)) return;
  throw WrongBase("tensors " + quote(packet.entries[first].tensor.name) + " and " +
                  quote(packet.entries[entry].tensor.name) +
                  " are one tensor in the base, but differ in the packet; use unpack");
}

}  // namespace shoestring
