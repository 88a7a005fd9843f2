// How many bytes a packet may take.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "shoestring/options.h"
#include "shoestring/tensor.h"

namespace shoestring {

// The one budget among some options, or none, once it has been checked.
class Budget {
 public:
  // Throws Error unless the options have at most one, and it makes sense.
  explicit Budget(const PackOptions& options);

  bool is_set() const { return max_bytes_ || ratio_ || bits_ || snr_; }
  std::optional<uint64_t> max_bytes() const { return max_bytes_; }
  std::optional<double> ratio() const { return ratio_; }
  std::optional<double> snr() const { return snr_; }

  // The cap on a packet of so many bytes and elements, if this budget is a cap.
  std::optional<uint64_t> cap(double nbytes, double elements) const;
  // The same for these tensors. Tied ones count once.
  std::optional<uint64_t> cap(std::span<const Tensor> tensors) const;

  bool operator==(const Budget&) const = default;

 private:
  std::optional<uint64_t> max_bytes_;
  std::optional<double> ratio_;
  std::optional<double> bits_;
  std::optional<double> snr_;
};

// Throws Error for a bad budget or number of threads.
void check_options(const PackOptions& options);

// A cap with room for the headers of so many tensors with short names, and for a few of their
// values. Error feedback makes headway under it, as it may not under the least cap that is
// accepted.
uint64_t least_useful_cap(uint64_t tensors, uint64_t values);

}  // namespace shoestring
