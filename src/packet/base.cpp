#include "packet/base.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/names.h"
#include "base/overlap.h"
#include "base/parallel.h"
#include "base/text.h"
#include "base/values.h"
#include "packet/fields.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Values are hashed in pieces of this many bytes, so that threads can share one tensor.
constexpr size_t kPieceBytes = size_t{1} << 20;

constexpr size_t kAmbiguous = SIZE_MAX;

ByteSpan bytes_of(std::span<const uint64_t> hashes) {
  return {reinterpret_cast<const uint8_t*>(hashes.data()), hashes.size_bytes()};
}

uint64_t hash_piece(const Tensor& tensor, size_t first_byte) {
  const size_t nbytes = std::min<size_t>(kPieceBytes, tensor.nbytes() - first_byte);
  const Values values(tensor);
  if (values.contiguous() != nullptr) return hash({values.contiguous() + first_byte, nbytes});
  const size_t size = size_of(value_type(tensor.dtype));
  const auto copy = allocate<uint8_t>(nbytes);
  values.copy(first_byte / size, nbytes / size, copy.get());
  return hash({copy.get(), nbytes});
}

}  // namespace

void check_dense(const Tensor& tensor) {
  if (tensor.positions)
    throw WrongBase("tensor " + quote(tensor.name) + " is sparse, but a base must be dense");
}

IndexedBase::IndexedBase(const Tensors& tensors, int threads)
    : tensors_(checked(tensors)), by_slot_(tensors_.items.size()) {
  std::iota(by_slot_.begin(), by_slot_.end(), 0);
  const auto name_of = [&](size_t index) -> const std::string& {
    return tensors_.items[index].name;
  };
  if (!tensors_.is_list) std::ranges::sort(by_slot_, {}, name_of);
  const auto extra = std::ranges::stable_partition(by_slot_, std::not_fn(is_extra_state), name_of);
  size_ = by_slot_.size() - extra.size();

  std::vector<NamedSlot> counted;
  for (size_t slot = 0; slot < by_slot_.size(); ++slot) {
    const Tensor& tensor = (*this)[slot];
    check_dense(tensor);
    slots_.emplace(tensor.name, slot);
    if (const std::string stripped = strip_wrappers(tensor.name); stripped != tensor.name) {
      const auto [known, is_new] = unwrapped_.emplace(stripped, slot);
      if (!is_new) known->second = kAmbiguous;
    }
    if (slot < size_) counted.push_back({tensor.name, slot});
  }
  hashes_ = hash_values(threads);
  id_ = identify(counted, tensors_.is_list);
}

std::optional<size_t> IndexedBase::find(const std::string& name) const {
  if (const auto found = slots_.find(name); found != slots_.end()) return found->second;
  const std::string stripped = strip_wrappers(name);
  for (const NameIndex* index : {&slots_, &unwrapped_}) {
    const auto found = index->find(stripped);
    if (found != index->end() && found->second != kAmbiguous) return found->second;
  }
  return std::nullopt;
}

void IndexedBase::check_form(bool is_list) const {
  if (is_list == tensors_.is_list) return;
  throw WrongBase(is_list ? "the tensors are a list, but the base has names; give both alike"
                          : "the tensors have names, but the base is a list; give both alike");
}

size_t IndexedBase::match(const Tensor& tensor) const {
  const std::optional<size_t> slot = find(tensor.name);
  if (!slot) {
    throw WrongBase("unknown name: tensor " + quote(tensor.name) +
                    " is not in the base; leave it out, or use a base that has it");
  }
  if (!have_same_layout((*this)[*slot], tensor)) {
    throw WrongBase(describe_mismatch(tensor, (*this)[*slot], "in the base"));
  }
  return *slot;
}

bool IndexedBase::has_twin(const Tensor& tensor) const {
  const std::optional<size_t> slot = find(tensor.name);
  return slot && have_same_layout((*this)[*slot], tensor);
}

BaseId IndexedBase::identify(std::span<const NamedSlot> slots, bool is_list) const {
  ByteWriter summary;
  summary.byte(is_list ? 1 : 0);
  for (const auto& [name, slot] : slots) {
    summary.text(name);
    write_layout(summary, (*this)[slot]);
  }
  const auto layout = static_cast<uint16_t>(hash(summary.bytes()));
  for (const NamedSlot& named : slots) summary.raw(bytes_of(hashes_[named.slot]));
  return {hash(summary.bytes()), layout};
}

uint64_t IndexedBase::digest(size_t slot) const { return hash(bytes_of(hashes_[slot])); }

bool IndexedBase::has_changed(int threads) const { return hash_values(threads) != hashes_; }

std::vector<std::vector<size_t>> IndexedBase::ties() const {
  std::vector<size_t> slot_at(by_slot_.size());
  for (size_t slot = 0; slot < by_slot_.size(); ++slot) slot_at[by_slot_[slot]] = slot;
  std::map<size_t, std::vector<size_t>> by_first;
  const std::vector<size_t> firsts = find_ties(tensors_.items);
  for (size_t i = 0; i < firsts.size(); ++i) {
    if (firsts[i] == i || std::max(slot_at[i], slot_at[firsts[i]]) >= size_) continue;
    by_first.try_emplace(firsts[i], 1, slot_at[firsts[i]]).first->second.push_back(slot_at[i]);
  }
  std::vector<std::vector<size_t>> groups;
  groups.reserve(by_first.size());
  for (auto& [first, group] : by_first) groups.push_back(std::move(group));
  return groups;
}

IndexedBase::Hashes IndexedBase::hash_values(int threads) const {
  const std::vector<size_t> firsts = find_first_views(tensors_.items);
  Hashes by_position(firsts.size());
  std::vector<std::pair<size_t, size_t>> pieces;
  uint64_t nbytes = 0;
  for (size_t i = 0; i < firsts.size(); ++i) {
    if (firsts[i] != i) continue;
    by_position[i].resize(divide_up(tensors_.items[i].nbytes(), kPieceBytes));
    for (size_t piece = 0; piece < by_position[i].size(); ++piece) pieces.emplace_back(i, piece);
    nbytes += tensors_.items[i].nbytes();
  }
  parallel_for(pieces.size(), threads_for(nbytes / 16, threads), [&](size_t index) {
    const auto [i, piece] = pieces[index];
    by_position[i][piece] = hash_piece(tensors_.items[i], piece * kPieceBytes);
  });
  Hashes hashes;
  hashes.reserve(firsts.size());
  for (const size_t position : by_slot_) hashes.push_back(by_position[firsts[position]]);
  return hashes;
}

Base::Base(const Tensors& tensors, int threads) {
  const Tensors views = checked(tensors);
  std::ranges::for_each(views.items, check_dense);
  const Tensors copy = copy_of(views);
  indexed_ = open_base(&copy, threads);
}

const Tensors& Base::tensors() const { return indexed_->tensors(); }

uint64_t Base::fingerprint() const { return indexed_->id().fingerprint; }

std::shared_ptr<const IndexedBase> BaseRef::open(int threads) const {
  check_threads(threads);
  return tensors_ != nullptr ? std::make_shared<const IndexedBase>(*tensors_, threads) : indexed_;
}

}  // namespace shoestring
