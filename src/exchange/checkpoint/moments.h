// An optimizer's moments under a budget, coded so that training can resume.
//
// A step is the first moment over the root of the second. So a second moment must keep its relative
// precision, however small it is, and a first moment must not gain noise where it was small.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "exchange/checkpoint/heap.h"

namespace shoestring {

// Has each draft count from zero if its base is further off than that, as it is after a few dozen
// steps. They are then to be coded without factors: a product spreads error over all values, where
// levels alone leave small values at zero.
void drop_stale_bases(Drafts first_moments, int threads);

// Coded by their logarithms, which are close to a sum of one term for the row and one for the
// column. No value is ever off by more than a factor of about 5.
class SecondMoments {
 public:
  // Finds the coarsest coding. The drafts are nonnegative, and stay uncoded until they are written.
  SecondMoments(Drafts drafts, int threads);

  // What they add to the packet at the least, with their larger headers.
  uint64_t least() const { return least_; }

  // `limit` is at least that. Returns what they did add.
  uint64_t write_within(Heap& heap, uint64_t limit);

  // As fine as it takes for the values themselves to meet the floor, or else exact.
  void write_above_snr(Heap& heap, double snr);

 private:
  void write(Heap& heap, Drafts batch);

  Drafts originals_;
  int threads_;
  std::deque<Draft> logarithms_;
  std::vector<Draft*> all_;
  std::vector<Drafts> batches_;
  std::vector<uint64_t> coarsest_;  // each batch's cost
  uint64_t least_ = 0;
};

}  // namespace shoestring
