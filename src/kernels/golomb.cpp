#include "kernels/golomb.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/bytes.h"

namespace shoestring {
namespace {

// Whole fields of up to this many bits can be read or written at any bit position.
constexpr int kWindow = 56;

// Writes to bytes that start as zeros, and have eight to spare.
class HighFirstWriter {
 public:
  explicit HighFirstWriter(uint8_t* bytes) : next_(bytes) {}

  // `value` must fit `count` bits, from 1 to kWindow.
  void put(uint64_t value, int count) {
    used_ += count;
    pending_ |= value << (64 - used_);
    store(__builtin_bswap64(pending_), next_);
    next_ += used_ / 8;
    pending_ <<= used_ & ~7;
    used_ %= 8;
  }

 private:
  uint8_t* next_;
  uint64_t pending_ = 0;
  int used_ = 0;
};

// Reads zeros past the end.
class HighFirstReader {
 public:
  explicit HighFirstReader(ByteSpan bytes) : bytes_(bytes) {}

  uint64_t unary() {
    for (uint64_t ones = 0;; position_ += kWindow, ones += kWindow) {
      const auto more = static_cast<size_t>(std::countl_one(peek()));
      if (more >= kWindow) continue;
      position_ += more + 1;
      return ones + more;
    }
  }

  // At most kWindow bits.
  uint64_t get(int count) {
    const uint64_t value = (peek() >> 1) >> (63 - count);
    position_ += static_cast<size_t>(count);
    return value;
  }

  bool is_at_end() const { return divide_up(position_, 8) == bytes_.size() && peek() == 0; }

 private:
  uint64_t peek() const {
    const size_t first = position_ / 8;
    uint64_t window = 0;
    if (first + sizeof(window) <= bytes_.size()) {
      window = load<uint64_t>(bytes_.data() + first);
    } else if (first < bytes_.size()) {
      std::memcpy(&window, bytes_.data() + first, bytes_.size() - first);
    }
    return __builtin_bswap64(window) << (position_ % 8);
  }

  ByteSpan bytes_;
  size_t position_ = 0;
};

constexpr uint64_t ones(int count) { return (uint64_t{1} << count) - 1; }

template <class Visit>
void for_each_gap(std::span<const uint64_t> positions, bool counts_skipped, const Visit& visit) {
  uint64_t from = 0;
  for (const uint64_t position : positions) {
    visit(position - from);
    from = position + (counts_skipped ? 1 : 0);
  }
}

}  // namespace

GolombCode GolombCode::fitted(std::span<const uint64_t> positions) {
  if (positions.empty()) return {};
  // The cost is convex in the shift, and least near the width of the mean gap.
  const auto width = static_cast<int>(std::bit_width((positions.back() + 1) / positions.size()));
  GolombCode code{std::min(width, kMaxShift)};
  for (uint64_t least = code.bits(positions); code.shift > 0; --code.shift) {
    const uint64_t bits = GolombCode{code.shift - 1}.bits(positions);
    if (bits > least) break;
    least = bits;
  }
  return code;
}

GolombCode GolombCode::nominal(double dropped) {
  const double shift = 1 + std::trunc(std::log2(std::log(0.618) / std::log(dropped)));
  return {static_cast<int>(std::clamp<double>(shift, 0, kMaxShift)), /*counts_skipped=*/false};
}

uint64_t GolombCode::bits(std::span<const uint64_t> positions) const {
  uint64_t sum = positions.size() * static_cast<size_t>(shift + 1);
  for_each_gap(positions, counts_skipped, [&](uint64_t gap) { sum += gap >> shift; });
  return sum;
}

Bytes GolombCode::write(std::span<const uint64_t> positions) const {
  const size_t size = divide_up(bits(positions), 8);
  Bytes stream(size + sizeof(uint64_t));
  HighFirstWriter out(stream.data());
  for_each_gap(positions, counts_skipped, [&](uint64_t gap) {
    uint64_t high = gap >> shift;
    if (high + static_cast<uint64_t>(shift) < kWindow) {
      const int length = static_cast<int>(high) + 1 + shift;
      out.put((ones(static_cast<int>(high)) << (shift + 1)) | (gap & ones(shift)), length);
      return;
    }
    for (; high >= kWindow; high -= kWindow) out.put(ones(kWindow), kWindow);
    out.put(ones(static_cast<int>(high)) << 1, static_cast<int>(high) + 1);
    for (int bit = shift; bit-- > 0;) out.put((gap >> bit) & 1, 1);
  });
  stream.resize(size);
  return stream;
}

Positions GolombCode::read(ByteSpan stream, size_t count, uint64_t end) const {
  if (count / 8 > stream.size()) throw_malformed("there are fewer indices than it says");
  Positions positions(count);
  HighFirstReader in(stream);
  uint64_t from = 0;
  uint64_t lowest = 0;
  for (uint64_t& position : positions) {
    const uint64_t high = in.unary();
    uint64_t gap = high;
    for (int left = shift; left > 0; left -= kWindow) {
      gap = (gap << std::min(left, kWindow)) | in.get(std::min(left, kWindow));
    }
    if (gap >> shift != high || gap >= end - from)
      throw_malformed("an index lies outside its tensor");
    position = from + gap;
    if (position < lowest) throw_malformed("an index comes twice");
    lowest = position + 1;
    from = counts_skipped ? lowest : position;
  }
  if (!in.is_at_end()) throw_malformed("the indices have the wrong length");
  return positions;
}

}  // namespace shoestring
