// Writing bytes, and reading untrusted ones.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "shoestring/tensor.h"

namespace shoestring {

static_assert(std::endian::native == std::endian::little, "values are copied as they lie");

// The `index`th T at `data`, which needs no alignment.
template <class T>
T load(const void* data, size_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const uint8_t*>(data) + (index * sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store(T value, void* data, size_t index = 0) {
  std::memcpy(static_cast<uint8_t*>(data) + (index * sizeof(T)), &value, sizeof(T));
}

// Two's complement 0, -1, 1, -2, ... to 0, 1, 2, 3, ... and back.
template <class Word>
constexpr Word zigzag(Word value) {
  static_assert(std::is_unsigned_v<Word>);
  return static_cast<Word>((value << 1) ^ (0 - (value >> ((8 * sizeof(Word)) - 1))));
}

template <class Word>
constexpr Word unzigzag(Word code) {
  static_assert(std::is_unsigned_v<Word>);
  return static_cast<Word>((code >> 1) ^ (0 - (code & 1)));
}

constexpr size_t divide_up(size_t count, size_t size) { return (count + size - 1) / size; }

constexpr size_t round_up(size_t count, size_t size) { return divide_up(count, size) * size; }

constexpr size_t varint_size(uint64_t value) {
  return divide_up(static_cast<size_t>(std::bit_width(value | 1)), 7);
}

// Throw CorruptPacket and Unsupported, for a reader that meets `what`.
[[noreturn]] void throw_malformed(std::string_view what);
[[noreturn]] void throw_newer(const std::string& what);

class ByteWriter {
 public:
  void byte(uint8_t value) { bytes_.push_back(value); }
  void raw(ByteSpan data) { bytes_.insert(bytes_.end(), data.begin(), data.end()); }
  void varint(uint64_t value);
  void sized(ByteSpan data);  // its length, then the data
  void text(std::string_view text);

  template <class T>
  void fixed(T value) {
    bytes_.resize(bytes_.size() + sizeof(T));
    store(value, bytes_.data() + bytes_.size() - sizeof(T));
  }

  void reserve(size_t size);
  const Bytes& bytes() const { return bytes_; }
  Bytes take() { return std::exchange(bytes_, {}); }

 private:
  Bytes bytes_;
};

// The mirror of ByteWriter. Throws CorruptPacket rather than read past the end.
class ByteReader {
 public:
  explicit ByteReader(ByteSpan data) : rest_(data) {}

  uint8_t byte() { return raw(1)[0]; }
  ByteSpan raw(uint64_t size);
  uint64_t varint();
  ByteSpan sized() { return raw(varint()); }
  std::string text();

  // A count of items that take at least a byte each, and so safe to allocate for.
  size_t count();

  template <class T>
  T fixed() {
    return load<T>(raw(sizeof(T)).data());
  }

  size_t remaining() const { return rest_.size(); }
  void expect_end() const;

 private:
  ByteSpan rest_;
};

}  // namespace shoestring
