// A base model, checked, indexed and fingerprinted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "shoestring/base.h"

namespace shoestring {

struct BaseId {
  uint64_t fingerprint = 0;
  uint16_t layout = 0;  // a hash of names, dtypes and shapes alone, to say how two bases differ

  bool operator==(const BaseId&) const = default;
};

// One of a base's tensors, under a name that it may have at the other end.
struct NamedSlot {
  std::string name;
  size_t slot;
};

// Throws WrongBase for a sparse tensor.
void check_dense(const Tensor& tensor);

// Packets refer to a base's tensors by slot: their place in order of name, or in a list as given.
// Extra state comes after all others, in slots that no packet and no fingerprint counts.
class IndexedBase {
 public:
  IndexedBase(const Tensors& tensors, int threads);

  const Tensors& tensors() const { return tensors_; }
  const BaseId& id() const { return id_; }
  size_t size() const { return size_; }  // without extra state
  const Tensor& operator[](size_t slot) const { return tensors_.items[by_slot_[slot]]; }
  size_t position(size_t slot) const { return by_slot_[slot]; }  // in `tensors`

  // The slot of this name, or else of the only one that differs from it by wrappers alone.
  std::optional<size_t> find(const std::string& name) const;

  // Throws WrongBase if one of the two is a list and the other has names.
  void check_form(bool is_list) const;

  // The slot that `find` gives, if it has this dtype and shape. Throws WrongBase, saying which
  // differs.
  size_t match(const Tensor& tensor) const;

  // Whether `match` would find one.
  bool has_twin(const Tensor& tensor) const;

  // The id that a base of these tensors would have, in this order.
  BaseId identify(std::span<const NamedSlot> slots, bool is_list) const;

  // A hash of one tensor's values.
  uint64_t digest(size_t slot) const;

  // Reads the values again.
  bool has_changed(int threads) const;

  // The groups of slots that `find_ties` takes for one tensor, each in the order of `tensors`.
  std::vector<std::vector<size_t>> ties() const;

 private:
  // For each slot, the hashes of its pieces.
  using Hashes = std::vector<std::vector<uint64_t>>;
  Hashes hash_values(int threads) const;

  Tensors tensors_;
  std::vector<size_t> by_slot_;
  size_t size_ = 0;
  NameIndex slots_;
  NameIndex unwrapped_;  // for the names that have wrappers
  Hashes hashes_;
  BaseId id_;
};

// Nothing for no base.
inline std::shared_ptr<const IndexedBase> open_base(const BaseRef& base, int threads) {
  return base.open(threads);
}

}  // namespace shoestring
