// An adaptive binary range coder, for whatever is too small or too sparse to pay for tables.
//
// A stream is the range-coded head followed by bulk sections. Sections are stacked from the end,
// and the head ends so that any bytes may follow it, so neither needs a length of its own in front.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "base/bytes.h"
#include "shoestring/tensor.h"

namespace shoestring {

// The chance of a zero bit in 1/65536, learned quickly at first and then ever more steadily.
class BitModel {
 public:
  uint32_t split(uint32_t range) const {
    return static_cast<uint32_t>((uint64_t{range} * zero_) >> 16);
  }

  void update(bool bit) {
    const int32_t goal = kMargin + ((65536 - (2 * kMargin)) & (static_cast<int32_t>(bit) - 1));
    zero_ = static_cast<uint16_t>(zero_ + (((goal - zero_) * kRates[seen_]) >> 15));
    if (seen_ + 1U < kRates.size()) ++seen_;
  }

 private:
  static constexpr int32_t kMargin = 32;
  static constexpr auto kRates = [] {
    std::array<int32_t, 255> rates{};
    for (size_t seen = 0; seen < rates.size(); ++seen) {
      rates[seen] = static_cast<int32_t>(32768 / (seen + 2));
    }
    return rates;
  }();

  uint16_t zero_ = 32768;
  uint16_t seen_ = 0;
};

// Numbers n below 2^64 - 1, as the Elias gamma code of n + 1: the count of its bits after the
// first in unary, then those bits. The unary digits and the first of the bits are learned.
struct NumberModel {
  static constexpr int kLengths = 24;  // longer numbers share the last models

  BitModel& longer(int length) { return longer_[slot(length)]; }
  BitModel& top_bit(int length) { return top_bit_[slot(length)]; }

 private:
  static size_t slot(int length) { return static_cast<size_t>(std::min(length, kLengths - 1)); }

  std::array<BitModel, kLengths> longer_;
  std::array<BitModel, kLengths> top_bit_;
};

inline constexpr uint32_t kRangeFloor = 1U << 24;
inline constexpr int kRawBitsAtOnce = 16;

// How many bytes end a head whose final range is `range`.
constexpr size_t closing_bytes(uint32_t range) { return range >= 2 * kRangeFloor ? 1 : 2; }

// Coded bits are unpredictable, so choices by them are made with masks rather than branches.
constexpr uint32_t mask_of(bool bit) { return 0 - static_cast<uint32_t>(bit); }

class RangeEncoder {
 public:
  void bit(BitModel& model, bool bit) {
    const uint32_t split = model.split(range_);
    model.update(bit);
    narrow(split & mask_of(bit), split + ((range_ - split - split) & mask_of(bit)));
  }

  // The low `count` bits of `value`, as they are.
  void raw(uint64_t value, int count) {
    while (count > 0) {
      const int now = std::min(count, kRawBitsAtOnce);
      count -= now;
      const uint32_t part = range_ >> now;
      narrow(static_cast<uint32_t>((value >> count) & ((1U << now) - 1)) * part, part);
    }
  }

  // A symbol of a fixed distribution, whose frequencies sum to 2^bits. Low symbols are the fastest.
  void symbol(std::span<const uint16_t> frequencies, int bits, uint8_t symbol) {
    const uint32_t part = range_ >> bits;
    narrow(std::accumulate(frequencies.begin(), frequencies.begin() + symbol, 0U) * part,
           frequencies[symbol] * part);
  }

  void number(NumberModel& model, uint64_t value) {
    const uint64_t code = value + 1;
    const int length = static_cast<int>(std::bit_width(code)) - 1;
    for (int i = 0; i < length; ++i) bit(model.longer(i), true);
    bit(model.longer(length), false);
    if (length == 0) return;
    bit(model.top_bit(length), ((code >> (length - 1)) & 1) != 0);
    raw(code, length - 1);
  }

  void signed_number(NumberModel& model, int64_t value) {
    number(model, zigzag(static_cast<uint64_t>(value)));
  }

  // A number that occurs once, with a model of its own.
  void number(uint64_t value);
  void signed_number(int64_t value) { number(zigzag(static_cast<uint64_t>(value))); }

  // `attach` is for a section whose size the decoder can work out; `section` writes it too.
  void attach(Bytes bytes) { sections_.push_back(std::move(bytes)); }
  void section(Bytes bytes);
  Bytes finish();

 private:
  void narrow(uint32_t start, uint32_t size) {
    low_ += start;
    if (low_ < start) carry();
    for (range_ = size; range_ < kRangeFloor; range_ <<= 8) shift_out();
  }

  void shift_out() {
    head_.push_back(static_cast<uint8_t>(low_ >> 24));
    low_ <<= 8;
  }

  void carry() {
    for (size_t i = head_.size() - 1; ++head_[i] == 0;) --i;
  }

  uint32_t low_ = 0;
  uint32_t range_ = UINT32_MAX;
  Bytes head_;
  std::vector<Bytes> sections_;
};

// The mirror of RangeEncoder. Takes untrusted bytes, and throws CorruptPacket.
class RangeDecoder {
 public:
  explicit RangeDecoder(ByteSpan stream);

  bool bit(BitModel& model) {
    const uint32_t split = model.split(range_);
    const bool bit = code_ >= split;
    model.update(bit);
    narrow(split & mask_of(bit), split + ((range_ - split - split) & mask_of(bit)));
    return bit;
  }

  uint64_t raw(int count) {
    uint64_t value = 0;
    while (count > 0) {
      const int now = std::min(count, kRawBitsAtOnce);
      count -= now;
      const uint32_t part = range_ >> now;
      const uint32_t digits = code_ / part;
      if (digits >> now != 0) throw_malformed("a range-coded stream is out of range");
      narrow(digits * part, part);
      value = (value << now) | digits;
    }
    return value;
  }

  uint8_t symbol(std::span<const uint16_t> frequencies, int bits) {
    const uint32_t part = range_ >> bits;
    if (code_ >= part << bits) throw_malformed("a range-coded stream is out of range");
    uint8_t symbol = 0;
    uint32_t start = 0;
    while (code_ - start >= frequencies[symbol] * part) start += frequencies[symbol++] * part;
    narrow(start, frequencies[symbol] * part);
    return symbol;
  }

  uint64_t number(NumberModel& model) {
    int length = 0;
    while (bit(model.longer(length))) {
      if (++length == 64) throw_malformed("a number has more than 64 bits");
    }
    if (length == 0) return 0;
    const uint64_t top = bit(model.top_bit(length)) ? 3 : 2;
    return ((top << (length - 1)) | raw(length - 1)) - 1;
  }

  // These refuse a number above `limit`, or a signed one beyond it either way.
  size_t number(NumberModel& model, size_t limit) {
    const uint64_t value = number(model);
    if (value > limit) throw_malformed("a number is out of range");
    return value;
  }
  int signed_number(NumberModel& model, int limit) {
    return static_cast<int>(unzigzag(number(model, 2 * static_cast<size_t>(limit))));
  }
  size_t number(size_t limit);
  int signed_number(int limit);

  ByteSpan attached(size_t size);
  ByteSpan section() { return attached(number(head_size_)); }

  // Throws unless the head and the sections have used exactly the whole stream.
  void finish() const;

 private:
  void narrow(uint32_t start, uint32_t size) {
    code_ -= start;
    for (range_ = size; range_ < kRangeFloor; range_ <<= 8) shift_in();
  }

  void shift_in() {
    uint8_t next = 0;
    if (position_ < stream_.size()) {
      next = stream_[position_];
    } else if (position_ >= stream_.size() + 3) {
      throw_malformed("a range-coded stream is cut short");
    }
    ++position_;
    code_ = (code_ << 8) | next;
  }

  ByteSpan stream_;
  size_t position_ = 0;
  size_t head_size_;  // what the sections so far leave of the stream
  uint32_t code_ = 0;
  uint32_t range_ = UINT32_MAX;
};

}  // namespace shoestring
