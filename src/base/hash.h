// XXH3-64, the hash behind checksums and fingerprints.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "shoestring/tensor.h"

namespace shoestring {

uint64_t hash(ByteSpan data);

// For tables of names. Its seed is random, so a stranger cannot choose names that collide.
struct NameHash {
  size_t operator()(std::string_view name) const;
};

// `hash` of bytes that come in pieces.
class Hasher {
 public:
  Hasher();
  Hasher(const Hasher&) = delete;
  Hasher& operator=(const Hasher&) = delete;
  ~Hasher();

  void add(const void* data, size_t nbytes);
  uint64_t digest() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shoestring
