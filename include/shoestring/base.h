// The model that both ends of a packet hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "shoestring/tensor.h"

namespace shoestring {

class IndexedBase;

// A copy of a model that is hashed once. Plain tensors are hashed again by each call that takes
// them as its base. It never changes, so threads may share it, and a copy of it costs nothing.
class Base {
 public:
  // Throws Error, and WrongBase for a sparse tensor.
  explicit Base(const Tensors& tensors, int threads = 1);

  // To read, and never to write.
  const Tensors& tensors() const;
  uint64_t fingerprint() const;

 private:
  friend class BaseRef;
  std::shared_ptr<const IndexedBase> indexed_;
};

// An argument that is a Base, a pointer to tensors, or nullptr for no base.
class BaseRef {
 public:
  BaseRef(const Tensors* tensors = nullptr) : tensors_(tensors) {}
  BaseRef(std::nullptr_t) {}
  BaseRef(const Base& base) : indexed_(base.indexed_) {}

  explicit operator bool() const { return tensors_ != nullptr || indexed_ != nullptr; }

  // For the library. Hashes the tensors unless that has been done. Gives nothing for no base.
  std::shared_ptr<const IndexedBase> open(int threads) const;

 private:
  const Tensors* tensors_ = nullptr;
  std::shared_ptr<const IndexedBase> indexed_;
};

}  // namespace shoestring
