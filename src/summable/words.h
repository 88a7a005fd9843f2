// Signed digits in unsigned words, laid out so that adding up words adds up each digit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shoestring {

// A word is a number in a radix so large that no sum of the senders' digits carries.
class WordLayout {
 public:
  WordLayout(size_t senders, uint32_t max_word, size_t digits);

  // The one with the most digits that are still fine enough for a Gaussian value.
  static WordLayout densest(size_t senders, uint32_t max_word);

  size_t digits() const { return digits_; }
  // A digit lies from -reach to reach. It is 0 if so many digits do not fit.
  int64_t reach() const { return reach_; }
  size_t words_for(size_t count) const { return (count + digits_ - 1) / digits_; }

  void write(std::span<const int32_t> digits, std::vector<uint32_t>& words) const;
  // The sums of `count` digits, from the sum of so many senders' words. Throws CorruptPacket.
  std::vector<int64_t> read(std::span<const uint64_t> sums, size_t count, size_t senders) const;

 private:
  size_t digits_;
  int64_t reach_ = 0;
  uint64_t radix_ = 1;
};

}  // namespace shoestring
