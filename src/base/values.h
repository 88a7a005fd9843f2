// A tensor as a flat row-major sequence of real values, whatever its strides.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "shoestring/tensor.h"

namespace shoestring {

// Values are worked on at most this many at a time, so that they stay in the fastest cache.
inline constexpr size_t kBlock = 2048;

// Room for a block of values of any dtype. Left uninitialised, for speed.
struct Block {
  alignas(64) std::array<uint8_t, kBlock * sizeof(double)> bytes;

  void* data() { return bytes.data(); }
};

// A block of zeros, which are zeros in every dtype.
const void* zeros();

// The number of real values: that of the elements, or twice that if they are complex.
uint64_t count_values(DType dtype, const Shape& shape);

// The `i`th of a sample of `taken` among `count`: all of them if those are equal. Steps of the
// golden ratio spread evenly and fall in step with no row length.
inline size_t scattered_index(size_t i, size_t taken, size_t count) {
  const uint64_t fraction = static_cast<uint32_t>(i * 0x9E3779B9);
  return taken == count ? i
                        : (fraction * (count >> 32)) + ((fraction * (count & UINT32_MAX)) >> 32);
}

class Values {
 public:
  // An absent tensor, which reads as zeros.
  Values() = default;
  // `tensor` must be valid, and its memory must outlive this.
  explicit Values(const Tensor& tensor);
  // Values of `size` bytes that follow each other at `data`.
  Values(const void* data, size_t size) : data_(static_cast<const uint8_t*>(data)), size_(size) {}
  // The same for a part of a tensor: rows of `width` values from position `first` on, which are
  // `stride` positions apart. No others may be read.
  Values(const void* data, size_t size, size_t first, size_t stride, size_t width);

  // A function of these values, worked out whenever it is read. `convert(in, count, out)` takes at
  // most kBlock of them, and gives as many of `size` bytes.
  using Converter = std::function<void(const void*, size_t, void*)>;
  Values converted(size_t size, Converter convert) const;

  bool present() const { return size_ != 0; }

  // Values `first` to `first + count`, aligned: where they lie if possible, else in `scratch`.
  // `count` is at most kBlock.
  const void* read(size_t first, size_t count, Block& scratch) const;

  // The same for any count, always copied. The tensor must be present.
  void copy(size_t first, size_t count, void* out) const;

  // The values at `count` positions, at most kBlock of them.
  const void* gather(const size_t* positions, size_t count, Block& scratch) const;

  // Asks for values that will soon be read.
  void prefetch(size_t first, size_t count) const;

  // All values, or nullptr unless they lie in order and aligned.
  const uint8_t* contiguous() const { return axes_.empty() && first_ == 0 ? data_ : nullptr; }

  // Whether the first `count` values have the same bits.
  friend bool are_equal(const Values& one, const Values& other, size_t count);

 protected:
  // Calls `visit(word, place, i)` for each of these values, with a zero of its size.
  template <class Visit>
  void walk(size_t first, size_t count, const Visit& visit) const;

  struct Axis {
    size_t length;
    ptrdiff_t stride;  // in bytes
  };

  const uint8_t* locate(size_t position) const;
  // Whether these values follow each other in memory.
  bool are_in_a_row(size_t first, size_t count) const;
  // Calls `use(place)`, where `place(position)` is `locate` in the quickest form for the layout.
  template <class Use>
  void with_locator(const Use& use) const;

  const uint8_t* data_ = nullptr;
  size_t size_ = 0;
  size_t first_ = 0;        // the position of the value at `data_`
  std::vector<Axis> axes_;  // innermost first; none if contiguous

 private:
  struct Conversion;
  std::shared_ptr<const Conversion> conversion_;  // if set, there is no `data_`
};

// For the few tensors that a caller gives to be written to.
class WritableValues : public Values {
 public:
  using Values::Values;

  // The inverses of `copy` and `gather`, for any count.
  void write(size_t first, size_t count, const void* values) const;
  void scatter(const size_t* positions, size_t count, const void* values) const;
};

}  // namespace shoestring
