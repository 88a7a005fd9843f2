// A sample gives a threshold that a few more than enough values should reach. One pass collects
// those, and the exact threshold is found among them.
#include "encode/top_k.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/select.h"

namespace shoestring {
namespace {

// From one chunk of one source.
struct Candidates {
  size_t source;
  size_t first;
  std::vector<uint32_t> offsets{};
  std::vector<float> magnitudes{};
};

// The `rank`th largest, from 0. It reorders them.
float largest(std::vector<float>& magnitudes, size_t rank) {
  std::ranges::nth_element(magnitudes, magnitudes.begin() + static_cast<ptrdiff_t>(rank),
                           std::greater());
  return magnitudes[rank];
}

std::vector<float> sample_magnitudes(std::span<const Source> sources, size_t stride) {
  std::vector<float> magnitudes;
  for (const Source& source : sources) {
    for (const float value : source.sample(divide_up(source.layout.count, stride)))
      magnitudes.push_back(std::abs(value));
  }
  return magnitudes;
}

std::vector<Candidates> collect(std::span<const Source> sources, float threshold) {
  std::vector<Candidates> chunks;
  for (size_t index = 0; index < sources.size(); ++index) {
    const size_t own = chunks.size();
    for (size_t first = 0; first < sources[index].layout.count; first += Source::kChunk)
      chunks.push_back({index, first});
    sources[index].for_each_block([&](const float* values, size_t first, size_t count) {
      Candidates& chunk = chunks[own + (first / Source::kChunk)];
      std::array<uint32_t, kBlock> found;
      for (const uint32_t i :
           std::span(found.data(), find_at_least(values, count, threshold, found.data()))) {
        chunk.offsets.push_back(static_cast<uint32_t>(first - chunk.first + i));
        chunk.magnitudes.push_back(std::abs(values[i]));
      }
    });
  }
  return chunks;
}

}  // namespace

std::vector<Positions> find_largest(std::span<const Source> sources, size_t count) {
  size_t values = 0;
  for (const Source& source : sources) values += source.layout.count;
  const size_t stride = std::max<size_t>(values >> 15, 16);
  std::vector<float> sample;
  if (count < values) sample = sample_magnitudes(sources, stride);

  std::vector<Candidates> chunks;
  std::vector<float> magnitudes;
  const double expected = static_cast<double>(count) / static_cast<double>(stride);
  for (auto rank = static_cast<size_t>(expected + (4 * std::sqrt(expected)) + 2);; rank *= 8) {
    const float threshold =
        std::max(rank < sample.size() ? largest(sample, rank) : 0, FLT_TRUE_MIN);
    chunks = collect(sources, threshold);
    magnitudes.clear();
    for (const Candidates& chunk : chunks)
      magnitudes.insert(magnitudes.end(), chunk.magnitudes.begin(), chunk.magnitudes.end());
    if (magnitudes.size() >= count || threshold == FLT_TRUE_MIN) break;
  }

  const float cutoff = magnitudes.size() > count ? largest(magnitudes, count) : 0;
  size_t ties = count - static_cast<size_t>(
                            std::ranges::count_if(magnitudes, [&](float x) { return x > cutoff; }));
  std::vector<Positions> positions(sources.size());
  for (const Candidates& chunk : chunks) {
    for (size_t i = 0; i < chunk.offsets.size(); ++i) {
      const bool wins_tie = chunk.magnitudes[i] == cutoff && ties > 0;
      ties -= wins_tie ? 1 : 0;
      if (wins_tie || chunk.magnitudes[i] > cutoff)
        positions[chunk.source].push_back(chunk.first + chunk.offsets[i]);
    }
  }
  return positions;
}

}  // namespace shoestring
