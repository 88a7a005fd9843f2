// A base model, checked, indexed and fingerprinted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/tensor.h"
#include "shoestring/tensor.h"

namespace shoestring {

struct BaseId {
  uint64_t fingerprint = 0;
  uint16_t layout = 0;  // a hash of names, dtypes and shapes alone, to say how two bases differ

  bool operator==(const BaseId&) const = default;
};

// Throws WrongBase for a sparse tensor.
void check_dense(const Tensor& tensor);

// Packets refer to a base's tensors by slot: their place in order of name, or in a list as given.
class Base {
 public:
  Base(const Tensors& tensors, int threads);

  const Tensors& tensors() const { return tensors_; }
  const BaseId& id() const { return id_; }
  size_t size() const { return by_slot_.size(); }
  const Tensor& operator[](size_t slot) const { return tensors_.items[by_slot_[slot]]; }

  bool has(const std::string& name) const { return slots_.contains(name); }

  // Throws WrongBase if one of the two is a list and the other has names.
  void check_form(bool is_list) const;

  // The slot of the tensor with this name, dtype and shape. Throws WrongBase, saying which differs.
  size_t match(const Tensor& tensor) const;

  // Whether `match` would find one.
  bool has_twin(const Tensor& tensor) const;

  // Reads the values again.
  BaseId identify(int threads) const;

 private:
  Tensors tensors_;
  std::vector<size_t> by_slot_;
  NameIndex slots_;
  BaseId id_;
};

// Nothing for nullptr.
std::unique_ptr<const Base> open_base(const Tensors* tensors, int threads);

}  // namespace shoestring
