#include "codecs/named/codebook.h"

#include <algorithm>
#include <cmath>

namespace shoestring {
namespace {

bool fits_float(const Ladder<double>& ladder) {
  return std::abs(ladder.origin) < 0x1p100 && ladder.scale < 0x1p100 &&
         (ladder.scale == 0 || ladder.scale > 0x1p-100);
}

Ladder<float> in_floats(const Ladder<double>& ladder) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {narrow(ladder.origin), narrow(ladder.scale), narrow(ladder.offset), narrow(ladder.first),
          narrow(ladder.last)};
}

// A sum and a count, which one instruction adds to.
using Total [[gnu::vector_size(2 * sizeof(double))]] = double;

}  // namespace

ValueReader codebook_reader(const Codebook& codebook, const uint8_t* codes) {
  if (!std::ranges::all_of(codebook, [](float entry) { return std::isfinite(entry); })) {
    throw_malformed("a codebook is not finite");
  }
  return [codebook, codes](size_t first, size_t count, void* out) {
    look_up(codes + first, count, codebook, static_cast<float*>(out));
  };
}

void spread_evenly(Bounds bounds, std::span<float> entries) {
  const auto last = static_cast<double>(entries.size() - 1);
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto place = static_cast<double>(i);
    entries[i] = static_cast<float>(((bounds.low * (last - place)) + (bounds.high * place)) / last);
  }
}

void climb_any(const float* values, size_t count, const Ladders<double>& ladders, uint8_t* codes) {
  if (fits_float(ladders.negative) && fits_float(ladders.positive)) {
    climb(values, count, {in_floats(ladders.negative), in_floats(ladders.positive), ladders.zero},
          codes);
  } else {
    scalar::climb(values, count, ladders, codes);
  }
}

Codebook code_with_centroids(const Source& source, uint8_t* codes, const CodeBlock& code) {
  // Neighbours often share a code, so they take turns among several totals.
  constexpr size_t kWays = 4;
  struct Totals {
    Total of_code[256][kWays]{};
  };
  std::vector<Totals> chunks(divide_up(source.layout.count, Source::kChunk));
  source.for_each_block([&](const float* values, size_t first, size_t count) {
    const uint8_t* own = codes + first;
    code(values, count, codes + first);
    Totals& totals = chunks[first / Source::kChunk];
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) totals.of_code[own[i]][i % kWays] += Total{values[i], 1};
  });

  Codebook codebook{};
  for (size_t i = 0; i < codebook.size(); ++i) {
    Total all{};
    for (const Totals& totals : chunks) {
      for (const Total& total : totals.of_code[i]) all += total;
    }
    if (all[1] > 0) codebook[i] = static_cast<float>(all[0] / all[1]);
  }
  return codebook;
}

}  // namespace shoestring
