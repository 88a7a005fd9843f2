#include "kernels/prefix_code.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "kernels/raw_bits.h"

namespace shoestring {
namespace {

constexpr int kMaxLength = 8;
constexpr int kLengthBits = 3;

// Huffman's lengths. Raising every count to 1/32 of the total keeps them within kMaxLength.
std::vector<int> choose_lengths(std::span<const uint32_t> counts) {
  struct Tree {
    uint64_t weight;
    uint32_t symbols;  // a bit for each
  };
  const uint64_t total = std::accumulate(counts.begin(), counts.end(), uint64_t{0});
  std::vector<Tree> trees;
  for (const uint64_t count : counts)
    trees.push_back({std::max(32 * count, total), 1U << trees.size()});

  std::vector<int> lengths(counts.size());
  while (trees.size() > 1) {
    std::ranges::stable_sort(trees, std::greater(), &Tree::weight);
    const Tree lightest = trees.back();
    trees.pop_back();
    trees.back() = {trees.back().weight + lightest.weight, trees.back().symbols | lightest.symbols};
    for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
      lengths[symbol] += static_cast<int>((trees.back().symbols >> symbol) & 1);
    }
  }
  return lengths;
}

// Canonical codes, by length and then by symbol, with the bit that is read first at the bottom.
std::vector<uint32_t> assign_codes(std::span<const int> lengths) {
  std::vector<uint32_t> codes(lengths.size());
  uint32_t next = 0;
  for (int length = 1; length <= kMaxLength; ++length) {
    next *= 2;
    for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
      if (lengths[symbol] != length) continue;
      for (int bit = 0; bit < length; ++bit)
        codes[symbol] = (2 * codes[symbol]) | ((next >> bit) & 1);
      ++next;
    }
  }
  if (next != 1U << kMaxLength) throw_malformed("code lengths do not make a complete code");
  return codes;
}

}  // namespace

void write_prefix_code(RangeEncoder& out, std::span<const uint32_t> counts,
                       std::span<const uint8_t> symbols) {
  const std::vector<int> lengths = choose_lengths(counts);
  for (const int length : lengths) out.raw(static_cast<uint64_t>(length - 1), kLengthBits);
  const std::vector<uint32_t> codes = assign_codes(lengths);
  BitWriter bits(symbols.size() * kMaxLength);
  for (const uint8_t symbol : symbols) bits.put(codes[symbol], lengths[symbol]);
  out.section(bits.finish());
}

void read_prefix_code(RangeDecoder& in, size_t alphabet, std::span<uint8_t> symbols) {
  std::vector<int> lengths(alphabet);
  for (int& length : lengths) length = static_cast<int>(in.raw(kLengthBits)) + 1;
  const std::vector<uint32_t> codes = assign_codes(lengths);

  struct Word {
    uint8_t symbol;
    uint8_t length;
  };
  std::array<Word, size_t{1} << kMaxLength> words{};
  for (size_t symbol = 0; symbol < alphabet; ++symbol) {
    for (size_t i = codes[symbol]; i < words.size(); i += size_t{1} << lengths[symbol]) {
      words[i] = {static_cast<uint8_t>(symbol), static_cast<uint8_t>(lengths[symbol])};
    }
  }
  BitReader bits(in.section());
  constexpr size_t kAtOnce = BitReader::kPeekBits / kMaxLength;
  for (size_t first = 0; first < symbols.size(); first += kAtOnce) {
    uint64_t window = bits.peek();
    for (uint8_t& symbol : symbols.subspan(first, std::min(kAtOnce, symbols.size() - first))) {
      const Word word = words[window % words.size()];
      symbol = word.symbol;
      window >>= word.length;
      bits.skip(word.length);
    }
  }
  bits.finish();
}

}  // namespace shoestring
