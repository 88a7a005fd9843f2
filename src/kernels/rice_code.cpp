#include "kernels/rice_code.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/raw_bits.h"

namespace shoestring {
namespace {

constexpr size_t kGroup = 64;  // numbers that share a parameter
constexpr int kMaxShift = 24;

size_t unary_bits(std::span<const uint32_t> group, int shift) {
  uint32_t zeros = 0;
  for (const uint32_t number : group) zeros += number >> shift;
  return zeros + group.size();
}

// The best shift is within one of that which the mean suggests.
int choose_shift(std::span<const uint32_t> group) {
  const size_t mean = std::reduce(group.begin(), group.end()) / group.size();
  const int shift = std::max(static_cast<int>(std::bit_width(mean)) - 2, 0);
  return unary_bits(group, shift + 1) + group.size() < unary_bits(group, shift) ? shift + 1 : shift;
}

// Writes the number of clear bits before each set one. There must be exactly `count`, the last in
// the last byte. `zeros` needs room for 64 more.
void read_unary(ByteSpan bytes, size_t count, uint32_t* zeros) {
  const auto refuse = [] { throw_malformed("a Rice code has the wrong length"); };
  if (bytes.empty() || bytes.back() == 0 || bytes.size() > 64 * count) refuse();
  size_t found = 0;
  size_t next = 0;
  for (size_t first = 0; first < bytes.size(); first += 8) {
    uint64_t word = 0;
    if (first + 8 <= bytes.size()) {
      word = load<uint64_t>(&bytes[first]);
    } else {
      std::memcpy(&word, &bytes[first], bytes.size() - first);
    }
    for (; word != 0; word &= word - 1) {
      const size_t bit = (8 * first) + static_cast<size_t>(std::countr_zero(word));
      zeros[found++] = static_cast<uint32_t>(bit - next);
      next = bit + 1;
    }
    if (found > count) refuse();
  }
  if (found != count) refuse();
}

}  // namespace

void write_rice_code(RangeEncoder& out, std::span<const uint32_t> numbers) {
  if (numbers.empty()) return;
  // Under either shift, the unary parts average fewer than 5 bits.
  BitWriter unary(numbers.size() * 5);
  BitWriter low_bits(numbers.size() * kMaxShift);
  NumberModel changes;
  int previous = 0;
  for (size_t first = 0; first < numbers.size(); first += kGroup) {
    const auto group = numbers.subspan(first, std::min(kGroup, numbers.size() - first));
    const int shift = choose_shift(group);
    out.signed_number(changes, shift - std::exchange(previous, shift));
    for (const uint32_t number : group) {
      uint32_t zeros = number >> shift;
      for (; zeros > 31; zeros -= 31) unary.put(0, 31);
      unary.put(1U << zeros, static_cast<int>(zeros) + 1);
      low_bits.put(number & ((1U << shift) - 1), shift);
    }
  }
  out.section(unary.finish());
  out.attach(low_bits.finish());
}

Buffer<uint32_t> read_rice_code(RangeDecoder& in, size_t count) {
  auto numbers = allocate<uint32_t>(count + 64);
  if (count == 0) return numbers;

  std::vector<int> shifts(divide_up(count, kGroup));
  NumberModel changes;
  size_t low_bit_count = 0;
  int shift = 0;
  for (size_t group = 0; group < shifts.size(); ++group) {
    shift += in.signed_number(changes, kMaxShift);
    if (shift < 0 || shift > kMaxShift) throw_malformed("a Rice parameter is out of range");
    shifts[group] = shift;
    low_bit_count += static_cast<size_t>(shift) * std::min(kGroup, count - (group * kGroup));
  }
  read_unary(in.section(), count, numbers.get());
  // Padding lets every number's low bits be fetched by one unchecked load.
  const ByteSpan section = in.attached(divide_up(low_bit_count, 8));
  Bytes low_bits(section.size() + sizeof(uint32_t));
  std::ranges::copy(section, low_bits.begin());

  uint64_t all_bits = 0;
  for (size_t first = 0, bit = 0; first < count; first += kGroup) {
    const auto group = std::span(&numbers[first], std::min(kGroup, count - first));
    const int group_shift = shifts[first / kGroup];
    const uint32_t mask = (1U << group_shift) - 1;
    uint32_t high_bits = 0;
    for (uint32_t& number : group) {
      high_bits |= number;
      number <<= group_shift;
    }
    all_bits |= uint64_t{high_bits} << group_shift;
    if (group_shift == 0) continue;
    for (uint32_t& number : group) {
      number |= (load<uint32_t>(&low_bits[bit / 8]) >> (bit % 8)) & mask;
      bit += static_cast<size_t>(group_shift);
    }
  }
  if (all_bits > INT32_MAX) throw_malformed("a number is out of range");
  return numbers;
}

}  // namespace shoestring
