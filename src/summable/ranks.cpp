#include "summable/ranks.h"

#include <algorithm>
#include <string>

#include "shoestring/error.h"

namespace shoestring {

void choose_ranks(SumPlan& plan, const std::vector<bool>& may_grow, uint64_t max_words) {
  for (TensorPlan& tensor : plan.tensors) {
    const bool is_matrix = std::min(tensor.lines.rows, tensor.lines.columns) > 1;
    tensor.rank = is_matrix && tensor.precision != Precision::kTwoWords ? 1 : 0;
  }
  uint64_t words = plan.words();
  if (words > max_words) {
    throw BudgetTooSmall("the budget is " + std::to_string(max_words) +
                             " words, but the vectors and one direction of each matrix take " +
                             std::to_string(words),
                         words);
  }
  const auto words_for = [&](const TensorPlan& tensor) {
    return plan.words_for(tensor.precision, tensor.count());
  };
  for (bool has_grown = true; has_grown;) {
    has_grown = false;
    for (size_t i = 0; i < plan.tensors.size(); ++i) {
      TensorPlan& tensor = plan.tensors[i];
      if (tensor.rank == 0 || !may_grow[i]) continue;
      TensorPlan grown = tensor;
      // A sum has no more directions than it has lines, so more would carry little.
      if (++grown.rank >= std::min(tensor.lines.rows, tensor.lines.columns)) grown.rank = 0;
      const uint64_t total = words - words_for(tensor) + words_for(grown);
      if (total > max_words) continue;
      tensor.rank = grown.rank;
      words = total;
      has_grown = true;
    }
  }
}

}  // namespace shoestring
