// Memory for whole tensors and for the working space of one tile.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

// An owned array of trivial values.
template <class T>
using Buffer = std::unique_ptr<T[], Free>;

void* allocate_bytes(size_t count, size_t size, bool zeroed);

template <class T>
Buffer<T> allocate(size_t count) {
  return Buffer<T>(static_cast<T*>(allocate_bytes(count, sizeof(T), false)));
}

// A large block of zeros costs nothing until it is written to.
template <class T>
Buffer<T> allocate_zeros(size_t count) {
  return Buffer<T>(static_cast<T*>(allocate_bytes(count, sizeof(T), true)));
}

// Starts on a cache line, so that no vector load straddles two.
template <class T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kLine{64};

  LineAllocator() = default;
  template <class Other>
  explicit LineAllocator(const LineAllocator<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), kLine)); }
  void deallocate(T* values, size_t /*count*/) { ::operator delete(values, kLine); }
  bool operator==(const LineAllocator&) const = default;
};

template <class T>
using AlignedVector = std::vector<T, LineAllocator<T>>;

// Zeros for a result, on huge pages if there are enough of them.
std::shared_ptr<uint8_t> share_zeros(size_t nbytes);

// For memory that is about to be written for the first time. Does nothing to a small block.
void prefer_huge_pages(void* block, size_t nbytes);

// For a call that allocates and frees a tile's working space over and over. Without it, glibc hands
// that space to the system after each tile, and faulting it in again takes as long as the coding.
void keep_working_space();

// Empties `bytes` and hands its pages to the system at once, which `free` would not do.
void release(Bytes& bytes);

}  // namespace shoestring
