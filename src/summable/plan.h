// What all senders of one round agree on, and where each thing lies in their words.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shoestring/tensor.h"
#include "summable/basis.h"
#include "summable/words.h"

namespace shoestring {

inline constexpr size_t kMaxSenders = size_t{1} << 24;
inline constexpr uint32_t kLeastMaxWord = 255;

// The numbers are the plan's.
enum class Precision : uint8_t {
  kDigit = 0,     // a part of a word, for rotated values whose size is known
  kWord = 1,      // for rotated values whose size is not
  kTwoWords = 2,  // for values that are sent as they are, and leave no residual
};

struct TensorPlan {
  Lines lines;
  size_t rank = 0;  // or 0 to send the values themselves
  Basis basis{};
  Precision precision = Precision::kWord;
  int log_range = 0;  // in eighths of a bit

  size_t count() const { return lines.count() * (rank == 0 ? lines.length() : rank); }
  // Values are cut off at plus and minus this.
  double range() const;
};

inline constexpr int kMaxLogRange = 8 * 100;

// A list starts with the word 1 and a word from the plan's hash. Then come the tallies, in two
// words each, and then each tensor's values.
struct SumPlan {
  size_t senders = 0;
  uint32_t max_word = 0;
  bool is_private = false;
  uint64_t round = 0;
  uint64_t model = 0;  // from `hash_layout`
  std::vector<TensorPlan> tensors{};
  uint32_t check_word = 0;

  // Each tally lies from 0 to 1: the weight over its limit, the share of the values that were cut
  // off, and each tensor's mean square over that of kTallyRanges. A private plan has 0 for the
  // second, and none of the rest.
  static constexpr size_t kWeight = 0, kClipped = 1, kEnergies = 2;
  static constexpr double kTallyRanges = 16;
  size_t tallies() const { return kEnergies + (is_private ? 0 : tensors.size()); }

  uint64_t seed_for(size_t tensor) const { return (round << 20) + tensor; }
  WordLayout layout_for(Precision precision) const;
  size_t words_for(Precision precision, size_t count) const;
  size_t words() const;
};

// Of the names and shapes, in order.
uint64_t hash_layout(const Tensors& tensors);

// A tensor's first axis by all its others.
Lines rows_of(const Shape& shape);

// The values of a float32 tensor, in row-major order. Throws Error for any other, and NonFinite.
std::vector<float> finite_floats_of(const Tensor& tensor);

// The bases are rounded, so the server too goes by what `read_plan` gives.
Bytes write_plan(const SumPlan& plan);
// Throws CorruptPacket, and Error if the plan is for other names or shapes than `model` has.
SumPlan read_plan(ByteSpan bytes, const Tensors& model);

}  // namespace shoestring
