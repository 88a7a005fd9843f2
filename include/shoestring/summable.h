// Updates as whole numbers that can be added up, as secure aggregation needs.
//
// In each round the server sends all senders one plan. Each turns its update into a list of words,
// and the server decodes the sum of those lists. It never needs one sender's list.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shoestring/role.h"
#include "shoestring/tensor.h"

namespace shoestring {

struct SumOptions {
  // The most words in a list. With none, every value has a word or two to itself.
  std::optional<uint64_t> max_words{};
  Roles roles{};  // Buffers of at most one axis are sent whole and finely, as integers are.
  // For differential privacy. Plans then depend on nothing but the weights and what `observe` is
  // given, and a list
  // never decodes to more than the norm of its update.
  bool is_private = false;
};

struct DecodedSum {
  Tensors mean;  // of the updates, by their weights, as float32
  size_t senders = 0;
  double clipped =
      0;  // the share of the senders' values that were cut off at the plan's range; 0 if private
};

// The server's side. Each sum tells it the directions and the sizes for the next plan.
class SumPlanner {
 public:
  // Reads only the names, dtypes and shapes. Throws Error, and Unsupported for complex values.
  explicit SumPlanner(const Tensors& model, const SumOptions& options = {});
  SumPlanner(SumPlanner&&) noexcept;
  SumPlanner& operator=(SumPlanner&&) noexcept;
  ~SumPlanner();

  // Starts a round of at most so many senders, whose words are at most `max_word`.
  // Throws Error, and BudgetTooSmall, whose minimum is in words.
  Bytes plan(size_t senders, uint32_t max_word);

  // Decodes the sum of any of the lists for the latest plan, and ends the round.
  // Throws CorruptPacket if it is no such sum, and Error if there is no round or no weight.
  DecodedSum finish(std::span<const uint64_t> sum);

  // Takes the next plan's directions and sizes from a change that the model has made since the last
  // `finish`, as float32. A private planner needs that, and so does a model
  // with momentum. Only a private one takes the sizes. Throws Error.
  void observe(const Tensors& change);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct Summand {
  std::vector<uint32_t> words;
  // To add to the next update, and half of it to the weights that training starts from, without
  // which the model may swing. It is zero for integers and running statistics.
  Tensors unsent;
};

inline constexpr double kMaxSummandWeight = 4096;

// A sender's side. `update` has the model's names and shapes, as float32. Weights near 1 give the
// first round the most precision.
//
// Takes an untrusted plan. Throws CorruptPacket, NonFinite, and Error.
Summand make_summand(ByteSpan plan, const Tensors& update, double weight = 1);

}  // namespace shoestring
