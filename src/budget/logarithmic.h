// Tensors of which every value must keep its relative precision, however small it is.
//
// An optimizer divides its step by the root of a second moment, and a quantizer's scale multiplies
// a whole block of weights. The least squared error would make the small ones zero.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "budget/job.h"

namespace shoestring {

// Codes them by their logarithms, which are close to a sum of one term for the row and one for the
// column. No value is ever off by more than a factor of about 5.
class LogarithmicCoder {
 public:
  // Is given jobs as soon as they hold their code.
  using Take = std::function<void(Jobs)>;

  // Finds the coarsest coding. The jobs are nonnegative, and stay as they are until taken.
  LogarithmicCoder(Jobs jobs, int threads);

  // What they add to the packet at the least, with their larger headers.
  uint64_t least() const { return least_; }

  // `limit` is at least that. Returns what they did add. Unless they must fill it, they leave
  // bytes that would gain them little.
  uint64_t code_within(uint64_t limit, bool must_fill, const Take& take);

  // As fine as it takes for the values themselves to meet the floor, or else exact.
  void code_above_snr(double snr, const Take& take);

 private:
  void hand_over(Jobs batch, const Take& take);

  Jobs originals_;
  int threads_;
  std::vector<Buffer<uint8_t>> goals_;  // for `in_logarithms`
  std::deque<TensorJob> logarithms_;
  std::vector<TensorJob*> all_;
  std::vector<Jobs> batches_;
  std::vector<uint64_t> coarsest_;  // each batch's cost
  uint64_t least_ = 0;
};

// For second moments that get fewer bytes than a LogarithmicCoder takes. Their smallest values are
// raised to a floor, the lowest that fits, so steps of training can only become shorter. It adds
// at most `limit` to the packet, which allows an offset for each, and returns how much.
uint64_t code_above_floors(Jobs jobs, uint64_t limit, int threads);

}  // namespace shoestring
