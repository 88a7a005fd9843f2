#include "summable/words.h"

#include <algorithm>

#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr int64_t kLeastReach = 6;
constexpr int64_t kMostReach = 1 << 23;  // so that a float holds any digit

bool fits(size_t senders, uint32_t max_word, size_t digits, int64_t reach) {
  const auto top = static_cast<double>(2 * reach);
  double word = 0;
  for (size_t i = 0; i < digits; ++i)
    word = (word * ((top * static_cast<double>(senders)) + 1)) + top;
  return word <= max_word;
}

}  // namespace

WordLayout::WordLayout(size_t senders, uint32_t max_word, size_t digits) : digits_(digits) {
  for (int64_t bit = kMostReach; bit > 0; bit /= 2) {
    if (reach_ + bit <= kMostReach && fits(senders, max_word, digits, reach_ + bit)) reach_ += bit;
  }
  radix_ = (2 * static_cast<uint64_t>(reach_) * senders) + 1;
}

WordLayout WordLayout::densest(size_t senders, uint32_t max_word) {
  size_t digits = 1;
  while (fits(senders, max_word, digits + 1, kLeastReach)) ++digits;
  return {senders, max_word, digits};
}

void WordLayout::write(std::span<const int32_t> digits, std::vector<uint32_t>& words) const {
  for (size_t first = 0; first < digits.size(); first += digits_) {
    uint64_t word = 0;
    for (size_t i = std::min(first + digits_, digits.size()); i-- > first;)
      word = (word * radix_) + static_cast<uint64_t>(digits[i] + reach_);
    words.push_back(static_cast<uint32_t>(word));
  }
}

std::vector<int64_t> WordLayout::read(std::span<const uint64_t> sums, size_t count,
                                      size_t senders) const {
  const int64_t offset = reach_ * static_cast<int64_t>(senders);
  std::vector<int64_t> digits(count);
  for (size_t first = 0; first < count; first += digits_) {
    uint64_t word = sums[first / digits_];
    bool is_possible = true;
    for (size_t i = first; i < std::min(first + digits_, count); ++i, word /= radix_) {
      digits[i] = static_cast<int64_t>(word % radix_) - offset;
      is_possible &= digits[i] <= offset;
    }
    if (!is_possible || word != 0)
      throw CorruptPacket("the sum holds a word that no senders' words add up to");
  }
  return digits;
}

}  // namespace shoestring
