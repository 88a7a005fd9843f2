// A sender's side: from an update to words.
#include <algorithm>
#include <cmath>
#include <random>

#include "base/hash.h"
#include "base/tensor.h"
#include "base/text.h"
#include "shoestring/error.h"
#include "shoestring/summable.h"
#include "summable/plan.h"
#include "summable/rotation.h"

namespace shoestring {
namespace {

// Rounds up or down at random, so that the senders' errors cancel in the sum. A private plan has
// it round towards zero, so that no norm grows.
class WordWriter {
 public:
  WordWriter(const SumPlan& plan, std::vector<uint32_t>& words) : plan_(plan), words_(words) {}

  size_t clipped() const { return clipped_; }

  // Writes `scale` times each value, and leaves in its place what the words stand for.
  void write(std::span<float> values, Precision precision, double scale) {
    const WordLayout layout = plan_.layout_for(precision);
    const int64_t reach = layout.reach();
    const int64_t low_digits = precision == Precision::kTwoWords ? 2 * reach : 1;
    const auto top = static_cast<double>(reach * low_digits);
    const ByteSpan bytes{reinterpret_cast<const uint8_t*>(values.data()), values.size_bytes()};
    std::mt19937_64 random(hash(bytes));
    std::vector<int32_t> digits;
    for (float& value : values) {
      const double wanted = value * scale * top;
      const double within = std::clamp(wanted, -top, top);
      clipped_ += within != wanted ? 1 : 0;
      const double chance = (static_cast<double>(random() >> 56) + 0.5) / 256;
      const double level = plan_.is_private ? std::trunc(within) : std::floor(within + chance);
      const int64_t high = std::llround(level / static_cast<double>(low_digits));
      digits.push_back(static_cast<int32_t>(high));
      if (precision == Precision::kTwoWords)
        digits.push_back(static_cast<int32_t>(static_cast<int64_t>(level) - (high * low_digits)));
      value = scale > 0 ? static_cast<float>(level / top / scale) : 0;
    }
    layout.write(digits, words_);
  }

 private:
  const SumPlan& plan_;
  std::vector<uint32_t>& words_;
  size_t clipped_ = 0;
};

float energy_tally(std::span<const float> values, double scale) {
  double energy = 0;
  for (const double value : values) energy += value * value;
  const double unit = scale / SumPlan::kTallyRanges;
  const auto count = static_cast<double>(std::max<size_t>(values.size(), 1));
  return static_cast<float>(std::min(energy / count * unit * unit, 1.0));
}

// Writes what the words of `sent` leave of `values`.
void write_unsent(std::span<const float> values, std::vector<float> sent, const TensorPlan& plan,
                  float* unsent) {
  for (float& value : sent) value = -value;
  std::ranges::copy(values, unsent);
  if (plan.rank > 0) {
    plan.basis.expand(sent, plan.lines, unsent);
  } else {
    std::ranges::transform(sent, values, unsent, std::plus<>());
  }
}

}  // namespace

Summand make_summand(ByteSpan plan, const Tensors& update, double weight) {
  if (std::isnan(weight) || weight < 0 || weight > kMaxSummandWeight) {
    throw Error("the weight must be from 0 to " + describe(kMaxSummandWeight) + ", not " +
                describe(weight));
  }
  const Tensors named = checked(update);
  const SumPlan agreed = read_plan(plan, named);
  Summand summand{{1, agreed.check_word}, allocate_tensors(named)};
  std::vector<uint32_t> value_words;
  WordWriter writer(agreed, value_words);
  std::vector<float> tallies = {static_cast<float>(weight / kMaxSummandWeight), 0};
  size_t count = 0;

  for (size_t i = 0; i < named.items.size(); ++i) {
    const TensorPlan& own = agreed.tensors[i];
    const std::vector<float> values = finite_floats_of(named.items[i]);
    std::vector<float> sent = own.rank > 0 ? own.basis.project(values.data(), own.lines) : values;
    const double scale = weight / own.range();
    if (!agreed.is_private) tallies.push_back(energy_tally(sent, scale));
    count += sent.size();
    if (own.precision == Precision::kTwoWords) {
      writer.write(sent, own.precision, scale);
      continue;
    }
    rotate(sent, agreed.seed_for(i));
    writer.write(sent, own.precision, scale);
    unrotate(sent, agreed.seed_for(i));
    write_unsent(values, std::move(sent), own,
                 reinterpret_cast<float*>(writable(summand.unsent.items[i])));
  }

  if (!agreed.is_private)
    tallies[SumPlan::kClipped] =
        static_cast<float>(writer.clipped()) / static_cast<float>(std::max<size_t>(count, 1));
  WordWriter(agreed, summand.words).write(tallies, Precision::kTwoWords, 1);
  summand.words.insert(summand.words.end(), value_words.begin(), value_words.end());
  return summand;
}

}  // namespace shoestring
