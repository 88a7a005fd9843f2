#include "codecs/auto/histogram.h"

#include <algorithm>
#include <cmath>

namespace shoestring {

Histogram::Histogram(std::span<const uint16_t> sample, double weight, size_t count)
    : count_(static_cast<double>(count)) {
  // Signed, for the compiler to vectorise. Taking 1 away first sends the zeros to the far end.
  int16_t top = 0;
  int16_t under_bottom = INT16_MAX;
  for (const uint16_t bin : sample) {
    top = std::max(top, static_cast<int16_t>(bin));
    under_bottom = std::min(under_bottom, static_cast<int16_t>((bin - 1) & INT16_MAX));
  }
  if (top == 0) return;
  std::vector<uint32_t> counts(static_cast<size_t>(top - under_bottom) + 1);
  for (const uint16_t bin : sample) ++counts[static_cast<size_t>(std::max(bin - under_bottom, 0))];

  double at_least = 0;
  for (size_t i = counts.size() - 1; i > 0; --i) {
    if (counts[i] == 0) continue;
    at_least = std::min(at_least + (weight * counts[i]), count_);
    bins_.push_back({static_cast<uint16_t>(static_cast<size_t>(under_bottom) + i),
                     static_cast<float>(at_least)});
  }
  std::ranges::reverse(bins_);
  bins_.shrink_to_fit();
}

double Histogram::count_above(double magnitude) const {
  const uint16_t bin = bin_of(magnitude);
  if (bins_.empty() || bin > bins_.back().bin) return 0;
  const auto found = std::ranges::lower_bound(bins_, bin, {}, &Bin::bin);
  if (found->bin != bin) return found->at_least;
  const double beyond = found + 1 == bins_.end() ? 0 : found[1].at_least;
  const double passed = static_cast<double>(std::bit_cast<uint64_t>(magnitude) << 16) * 0x1p-64;
  return found->at_least + ((beyond - found->at_least) * passed);
}

double Histogram::squares_below(double magnitude, double unit) const {
  const double above = count_above(magnitude);
  const double scale = 1 / unit;
  double sum = 0;
  for (size_t i = 0; i < bins_.size() && bins_[i].at_least > above; ++i) {
    const double beyond = i + 1 < bins_.size() ? bins_[i + 1].at_least : 0;
    const uint64_t middle_bits = std::min((bins_[i].bin * 2U) + 1, 0xFFDFU);  // short of infinity
    const double middle = std::bit_cast<double>(middle_bits << 47) * scale;
    sum += (bins_[i].at_least - std::max(beyond, above)) * middle * middle;
  }
  return sum;
}

}  // namespace shoestring
