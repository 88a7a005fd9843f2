#include "kernels/symbols.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/rans.h"
#include "kernels/select.h"

namespace shoestring {
namespace {

// A count travels as its root: half its square root, rounded. Counts are uncertain by about their
// square root anyway, so this loses about a bit for each symbol in use, whatever the count.
using Roots = std::array<int, 256>;
constexpr int kMaxRoot = 1024;

Roots take_roots(const Counts& counts) {
  Roots roots{};
  for (size_t symbol = 0; symbol < counts.size(); ++symbol) {
    if (counts[symbol] == 0) continue;
    roots[symbol] = static_cast<int>(std::lround(std::sqrt(counts[symbol]) / 2));
  }
  return roots;
}

// Shares kRansTotal out by the squares of the roots, at least 1 to each symbol in use.
Frequencies to_frequencies(std::span<const int> roots) {
  int64_t total = 0;
  for (const int64_t root : roots) total += root * root;
  Frequencies frequencies{};
  int sum = 0;
  for (size_t symbol = 0; symbol < roots.size(); ++symbol) {
    const int64_t root = roots[symbol];
    if (root == 0) continue;
    const int64_t share = ((root * root * kRansTotal) + (total / 2)) / total;
    frequencies[symbol] = static_cast<uint16_t>(std::max<int64_t>(share, 1));
    sum += frequencies[symbol];
  }
  // The commonest symbol makes up the difference, giving at most a quarter of its share at a time.
  while (sum != kRansTotal) {
    uint16_t& largest = *std::ranges::max_element(std::span(frequencies).first(roots.size()));
    const int change = std::max(kRansTotal - sum, -(largest / 4));
    largest = static_cast<uint16_t>(largest + change);
    sum += change;
  }
  return frequencies;
}

// A root is coded as its difference from the one before. Tokens come in pairs of opposite sign, so
// the model depends on the symbol's parity, and on the size of the root before.
class RootModels {
 public:
  NumberModel& operator()(size_t symbol, int previous) {
    const auto size = static_cast<size_t>(std::bit_width(static_cast<unsigned>(previous)));
    return models_[symbol % 2][std::min<size_t>((size + 1) / 2, 3)];
  }

 private:
  std::array<std::array<NumberModel, 4>, 2> models_;
};

}  // namespace

std::vector<Counts> count_symbols(const uint8_t* symbols, const uint8_t* contexts, size_t count,
                                  size_t context_count) {
  // The sample is one stretch in every few, a prime number so as to fall in step with no row.
  constexpr size_t kStretch = 64;
  const uint32_t skip = count < 30'000 ? 1 : count < 300'000 ? 5 : 13;
  std::vector<Counts> counts(context_count);
  std::vector<Counts> odd_counts(context_count);  // so that a run does not wait on one counter
  for (size_t first = 0; first < count; first += skip * kStretch) {
    const size_t end = std::min(first + kStretch, count);
    for (size_t i = first; i + 1 < end; i += 2) {
      ++counts[contexts[i]][symbols[i]];
      ++odd_counts[contexts[i + 1]][symbols[i + 1]];
    }
    if (end % 2 != 0) ++counts[contexts[end - 1]][symbols[end - 1]];
  }
  Counts totals{};
  for (size_t context = 0; context < context_count; ++context) {
    for (size_t symbol = 0; symbol < totals.size(); ++symbol) {
      uint32_t& found = counts[context][symbol];
      found = (found + odd_counts[context][symbol]) * skip;
      totals[symbol] += found;
    }
  }
  if (skip == 1) return counts;

  // No symbol may be missed. The low ones are all given a count, and the rare tail is counted
  // fully.
  uint8_t last_common = UINT8_MAX;
  for (size_t tail = 0; last_common > 0 && (tail += totals[last_common]) < count / 64;)
    --last_common;
  for (Counts& context_counts : counts) {
    for (size_t symbol = 0; symbol < totals.size(); ++symbol) {
      context_counts[symbol] = symbol > last_common ? 0 : std::max(context_counts[symbol], 1U);
    }
  }
  std::array<uint32_t, 4096> places;
  for (size_t first = 0; first < count; first += places.size()) {
    const size_t rare = find_above(symbols + first, std::min(places.size(), count - first),
                                   last_common, places.data());
    for (const uint32_t place : std::span(places).first(rare)) {
      ++counts[contexts[first + place]][symbols[first + place]];
    }
  }
  return counts;
}

double entropy_bits(const Counts& counts) {
  double total = 0;
  double bits = 0;
  for (const double count : counts) {
    if (count == 0) continue;
    total += count;
    bits -= count * std::log2(count);
  }
  return total == 0 ? 0 : bits + (total * std::log2(total));
}

void write_symbols(RangeEncoder& out, std::span<const Counts> counts, const uint8_t* symbols,
                   const uint8_t* contexts, size_t count) {
  std::vector<Frequencies> tables;
  NumberModel last_model;
  RootModels root_models;
  for (const Counts& context_counts : counts) {
    Roots roots = take_roots(context_counts);
    size_t last = roots.size() - 1;
    while (last > 0 && roots[last] == 0) --last;
    roots[last] = std::max(roots[last], 1);  // A context that never occurs still needs a table.

    out.number(last_model, last);
    int previous = 0;
    for (size_t symbol = last + 1; symbol-- > 0;) {
      out.signed_number(root_models(symbol, previous), roots[symbol] - previous);
      previous = roots[symbol];
    }
    tables.push_back(to_frequencies(std::span(roots).first(last + 1)));
  }
  out.section(rans_encode(tables, contexts, symbols, count));
}

void read_symbols(RangeDecoder& in, size_t alphabet, size_t context_count, const uint8_t* contexts,
                  size_t count, uint8_t* symbols) {
  std::vector<Frequencies> tables;
  NumberModel last_model;
  RootModels root_models;
  while (tables.size() < context_count) {
    Roots roots{};
    const size_t last = in.number(last_model, alphabet - 1);
    int root = 0;
    for (size_t symbol = last + 1; symbol-- > 0;) {
      root += in.signed_number(root_models(symbol, root), kMaxRoot);
      if (root < (symbol == last ? 1 : 0) || root > kMaxRoot) {
        throw_malformed("a frequency is out of range");
      }
      roots[symbol] = root;
    }
    tables.push_back(to_frequencies(std::span(roots).first(last + 1)));
  }
  rans_decode(tables, contexts, in.section(), count, symbols);
}

}  // namespace shoestring
