// Bits that no model could predict, packed lowest first.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/bytes.h"

namespace shoestring {

class BitWriter {
 public:
  explicit BitWriter(size_t max_bits) : bytes_((max_bits / 8) + sizeof(pending_) + 1) {}

  // `value` must fit `count` bits, at most 32.
  void put(uint32_t value, int count) {
    pending_ |= uint64_t{value} << pending_bits_;
    pending_bits_ += static_cast<size_t>(count);
    store(pending_, bytes_.data() + size_);
    size_ += pending_bits_ / 8;
    pending_ >>= pending_bits_ & ~size_t{7};
    pending_bits_ %= 8;
  }

  // Many at once. Its bytes could be any of its members for all the compiler knows, so this works
  // on copies of them.
  void put_all(const uint32_t* values, const uint8_t* counts, size_t count) {
    uint8_t* next = bytes_.data() + size_;
    uint64_t pending = pending_;
    size_t bits = pending_bits_;
    for (size_t i = 0; i < count; ++i) {
      pending |= uint64_t{values[i]} << bits;
      bits += counts[i];
      store(pending, next);
      next += bits / 8;
      pending >>= bits & ~size_t{7};
      bits %= 8;
    }
    size_ = static_cast<size_t>(next - bytes_.data());
    pending_ = pending;
    pending_bits_ = bits;
  }

  // `put` for up to 64 bits.
  void put_wide(uint64_t value, int count) {
    if (count > 32) {
      put(static_cast<uint32_t>(value), 32);
      value >>= 32;
      count -= 32;
    }
    put(static_cast<uint32_t>(value), count);
  }

  size_t position() const { return (8 * size_) + pending_bits_; }

  Bytes finish() {
    bytes_.resize(size_ + divide_up(pending_bits_, 8));
    return std::move(bytes_);
  }

 private:
  Bytes bytes_;
  size_t size_ = 0;
  uint64_t pending_ = 0;
  size_t pending_bits_ = 0;
};

// Reads zeros past the end; `finish` tells whether that happened.
class BitReader {
 public:
  explicit BitReader(ByteSpan bytes) : bytes_(bytes) {}

  // The next kPeekBits bits, and maybe more.
  static constexpr size_t kPeekBits = 56;
  uint64_t peek() const {
    const size_t first = position_ / 8;
    uint64_t window = 0;
    if (first + sizeof(window) <= bytes_.size()) {
      window = load<uint64_t>(bytes_.data() + first);
    } else if (first < bytes_.size()) {
      std::memcpy(&window, bytes_.data() + first, bytes_.size() - first);
    }
    return window >> (position_ % 8);
  }

  // `peek`, where `has` has shown that the bytes are there.
  bool has(size_t bits) const {
    return ((position_ + bits) / 8) + sizeof(uint64_t) <= bytes_.size();
  }
  uint64_t peek_within() const {
    return load<uint64_t>(bytes_.data() + (position_ / 8)) >> (position_ % 8);
  }

  size_t position() const { return position_; }
  void skip(int count) { position_ += static_cast<size_t>(count); }

  uint32_t get(int count) {
    const auto value = static_cast<uint32_t>(peek() & ((uint64_t{1} << count) - 1));
    skip(count);
    return value;
  }

  uint64_t get_wide(int count) {
    if (count <= 32) return get(count);
    const uint64_t low = get(32);
    return low | (uint64_t{get(count - 32)} << 32);
  }

  void finish() const {
    if (divide_up(position_, 8) != bytes_.size()) throw_malformed("raw bits have the wrong length");
  }

 private:
  ByteSpan bytes_;
  size_t position_ = 0;
};

}  // namespace shoestring
