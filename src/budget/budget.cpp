#include "shoestring/budget.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "base/overlap.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {

Budget::Budget(const PackOptions& options)
    : max_bytes_(options.max_bytes), ratio_(options.ratio), bits_(options.bits), snr_(options.snr) {
  const std::array are_set = {max_bytes_.has_value(), ratio_.has_value(), bits_.has_value(),
                              snr_.has_value()};
  if (std::ranges::count(are_set, true) > 1)
    throw Error("give at most one of max_bytes, ratio, bits and snr");
  for (const auto& [name, value] : {std::pair("ratio", ratio_), {"bits", bits_}}) {
    if (value && (!std::isfinite(*value) || *value <= 0))
      throw Error(std::string(name) + " must be finite and above 0, not " + describe(*value));
  }
  if (snr_ && !std::isfinite(*snr_)) throw Error("snr must be finite, not " + describe(*snr_));
}

std::optional<uint64_t> Budget::cap(double nbytes, double elements) const {
  const auto whole = [](double bytes) { return static_cast<uint64_t>(std::min(bytes, 0x1p62)); };
  if (ratio_) return whole(nbytes / *ratio_);
  if (bits_) return whole(elements * *bits_ / 8);
  return max_bytes_;
}

std::optional<uint64_t> Budget::cap(std::span<const Tensor> tensors) const {
  if (!ratio_ && !bits_) return max_bytes_;
  double nbytes = 0;
  double elements = 0;
  const std::vector<size_t> firsts = find_ties(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (firsts[i] != i) continue;
    nbytes += static_cast<double>(tensors[i].nbytes());
    elements += static_cast<double>(stored_part(tensors[i]).size());
  }
  return cap(nbytes, elements);
}

void check_options(const PackOptions& options) {
  check_threads(options.threads);
  const Budget checked(options);
}

uint64_t least_useful_cap(uint64_t tensors, uint64_t values) {
  return 96 + (40 * tensors) + (values >> 14);
}

}  // namespace shoestring
