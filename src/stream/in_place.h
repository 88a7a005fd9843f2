// Error feedback on memory that the caller keeps.
#pragma once

#include <vector>

#include "stream/feedback.h"

namespace shoestring {

// A round of Feedback for tensors that are each a `Residual::in_place`. They have no base.
class InPlaceFeedback {
 public:
  // `sums` comes from `checked`. Both arguments must outlive this. Throws NonFinite and Error.
  InPlaceFeedback(const Tensors& sums, const PackOptions& options);

  // For a caller that weights them before `pack`.
  Jobs jobs() { return feedback_.packer().all(); }

  // Call each once, in this order. `pack` throws BudgetTooSmall.
  const Bytes& pack();
  // Overwrites the tensors with what the packet lacks. `take` is shown what it has.
  void subtract(const std::function<void(const CodedTile&, const DecodedTile&)>& take = {});

 private:
  int threads_;
  std::vector<Residual> residuals_;
  Feedback feedback_;
  Bytes packet_;
};

}  // namespace shoestring
