// Coding the jobs whose recipes name a value codec.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "budget/job.h"

namespace shoestring {

// For each job, the one whose selection it takes, which is most often itself. Throws Error for a
// `like` that names no tensor of the same shape with a selection of its own making.
std::vector<size_t> owners_of(std::span<const TensorJob> jobs);

// Their sizes are known early, so their codes are written straight into the packet.
class NamedEncoder {
 public:
  // Selects values and reserves room for them. The jobs are surveyed and tied. Throws Error.
  NamedEncoder(Jobs jobs, std::vector<size_t> owners, int threads);

  // `rooms` has each job's reserved bytes.
  void write(std::span<uint8_t* const> rooms) const;
  void write(size_t index, uint8_t* room, int threads) const;

 private:
  Source source_of(size_t index, int threads) const;
  void select_largest();
  void reserve(size_t index);

  Jobs jobs_;
  std::vector<size_t> owners_;
  int threads_;
  std::vector<std::shared_ptr<const Positions>> positions_;  // none for all
  std::vector<Variant> variants_;
};

}  // namespace shoestring
