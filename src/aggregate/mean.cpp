#include "aggregate/mean.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "base/memory.h"
#include "codecs/arithmetic.h"

namespace shoestring {
namespace {

template <class Real, class Visit>
void for_each_difference(DType dtype, const void* values, const void* base, size_t count,
                         const Visit& visit) {
  Block values_scratch;
  Block base_scratch;
  const Real* to = as_real<Real>(dtype, values, count, values_scratch);
  const Real* from = as_real<Real>(dtype, base, count, base_scratch);
  for (size_t i = 0; i < count; ++i) {
    // A NaN here is a value that is not finite and as the base, so it has not changed.
    const double difference = static_cast<double>(to[i]) - from[i];
    visit(i, std::isnan(difference) ? 0 : difference);
  }
}

// The weighted sum of differences from the base, in double.
class Sums {
 public:
  static constexpr bool kCountsSenders = false;

  explicit Sums(size_t count) : count_(count), sums_(allocate_zeros<double>(count)) {}

  void scale_weights(double factor) {
    for (size_t i = 0; i < count_; ++i) sums_[i] *= factor;
  }

  void add(size_t position, double difference, double weight) {
    sums_[position] += weight * difference;
  }
  void prefetch(size_t position) const { __builtin_prefetch(&sums_[position]); }
  double mean(size_t position, double divisor) const { return sums_[position] / divisor; }

 private:
  size_t count_;
  Buffer<double> sums_;
};

// The mean difference among the senders that selected or changed each value. It is kept as a
// running mean, so that it and its weight together take no more room than a sum in double.
template <class Real>
class ElementMeans {
 public:
  static constexpr bool kCountsSenders = true;

  explicit ElementMeans(size_t count) : count_(count), elements_(allocate_zeros<Element>(count)) {}

  void scale_weights(double factor) {
    for (size_t i = 0; i < count_; ++i)
      elements_[i].weight = static_cast<Real>(elements_[i].weight * factor);
  }

  void add(size_t position, double difference, double weight) {
    Element& element = elements_[position];
    const double total = element.weight + weight;
    element.mean = static_cast<Real>(element.mean + ((difference - element.mean) * weight / total));
    element.weight = static_cast<Real>(total);
  }
  void prefetch(size_t position) const { __builtin_prefetch(&elements_[position]); }
  double mean(size_t position, double /*divisor*/) const { return elements_[position].mean; }

 private:
  struct Element {
    Real mean;
    Real weight;
  };
  size_t count_;
  Buffer<Element> elements_;
};

// Weights are taken in a unit near the largest so far, so that they cannot make a sum overflow.
class Weights {
 public:
  explicit Weights(Divisor divisor) : by_all_(divisor == Divisor::kAll) {}

  template <class Totals>
  void begin(double weight, Totals& totals) {
    if (sum_ == 0 || weight > unit_ * 0x1p32) {
      const double unit = std::ldexp(1.0, std::ilogb(weight));
      if (sum_ != 0) totals.scale_weights(unit_ / unit);
      unit_ = unit;
    }
    current_ = std::max(weight / unit_, DBL_MIN);
    sum_ += weight;
  }

  double current() const { return current_; }
  double senders() const { return sum_ / unit_; }
  double divisor(double total_weight) const { return by_all_ ? total_weight / unit_ : senders(); }

 private:
  bool by_all_;
  double unit_ = 1;
  double current_ = 0;
  double sum_ = 0;
};

template <class Real, class Differences>
class FloatMean final : public Mean {
 public:
  FloatMean(DType dtype, size_t count, Divisor divisor)
      : dtype_(dtype), weights_(divisor), differences_(count) {}

  void begin(double weight, bool nonnegative) override {
    weights_.begin(weight, differences_);
    nonnegative_ = nonnegative_ && nonnegative;
  }

  void add(const Run& run, const void* values, const void* base) override {
    const double weight = weights_.current();
    for_each_difference<Real>(dtype_, values, base, run.count, [&](size_t i, double difference) {
      if (Differences::kCountsSenders && difference == 0) return;
      differences_.add(run.position + i, difference, weight);
    });
  }

  void add(const Changes& changes) override {
    // Nearly every one misses the cache. Asking ahead keeps many misses in flight.
    constexpr size_t kAhead = 32;
    const double weight = weights_.current();
    for_each_difference<Real>(
        dtype_, changes.values, changes.base, changes.count, [&](size_t i, double difference) {
          if (i + kAhead < changes.count) differences_.prefetch(changes.positions[i + kAhead]);
          if (Differences::kCountsSenders && difference == 0 && !changes.are_listed) return;
          differences_.add(changes.positions[i], difference, weight);
        });
  }

  bool finish(const Run& run, const void* base, double total_weight, void* out) const override {
    const double divisor = weights_.divisor(total_weight);
    const double max = traits(dtype_).format.max;
    Block scratch;
    const Real* origin = as_real<Real>(dtype_, base, run.count, scratch);
    std::array<Real, kBlock> means;
    bool finite = true;
    for (size_t i = 0; i < run.count; ++i) {
      const double difference = differences_.mean(run.position + i, divisor);
      finite &= std::isfinite(difference);
      // A mean of values that are not negative can be so by rounding alone.
      const bool raise = nonnegative_ && (origin[i] >= 0 || divisor == weights_.senders());
      const double mean = std::clamp(origin[i] + difference, raise ? 0 : -max, max);
      means[i] = std::isfinite(mean) ? static_cast<Real>(mean) : 0;
    }
    from_real(dtype_, means.data(), run.count, out);

    // What nobody changed keeps its bits, be they a NaN's or a negative zero's.
    with_word(size_of(dtype_), [&]<class Word>(Word) {
      for (size_t i = 0; i < run.count; ++i) {
        if (means[i] == origin[i] || !std::isfinite(origin[i])) store(load<Word>(base, i), out, i);
      }
    });
    return finite;
  }

 private:
  DType dtype_;
  Weights weights_;
  Differences differences_;
  bool nonnegative_ = true;
};

// Sums distances from the first sender's values, so that 64-bit integers on which the senders
// nearly agree stay exact, however large.
template <class Word>
class IntegerMean final : public Mean {
 public:
  IntegerMean(DType dtype, size_t count, Divisor divisor)
      : sign_(traits(dtype).kind == Kind::kSigned ? Word{1} << ((8 * sizeof(Word)) - 1) : 0),
        weights_(divisor),
        anchors_(allocate<Word>(count)),
        distances_(count) {}

  void begin(double weight, bool /*nonnegative*/) override {
    is_first_ = weights_.senders() == 0;
    weights_.begin(weight, distances_);
  }

  void add(const Run& run, const void* values, const void* /*base*/) override {
    if (is_first_) {
      std::memcpy(&anchors_[run.position], values, run.count * sizeof(Word));
      return;
    }
    for (size_t i = 0; i < run.count; ++i) {
      const size_t position = run.position + i;
      distances_.add(position, distance(anchors_[position], load<Word>(values, i)),
                     weights_.current());
    }
  }

  // Scattered changes come for floats alone.
  void add(const Changes& /*changes*/) override {}

  bool finish(const Run& run, const void* base, double total_weight, void* out) const override {
    const double divisor = weights_.divisor(total_weight);
    const double absent = 1 - (weights_.senders() / divisor);
    for (size_t i = 0; i < run.count; ++i) {
      const Word anchor = anchors_[run.position + i];
      const double mean = distances_.mean(run.position + i, divisor) +
                          (absent * distance(anchor, load<Word>(base, i)));
      // Rounding from the even number below the anchor sends ties to even results.
      const double offset = std::nearbyint(mean + static_cast<double>(anchor & 1));
      store(move(static_cast<Word>(anchor - (anchor & 1)), offset), out, i);
    }
    return true;
  }

 private:
  // With the sign bit flipped, signed integers are in the order of unsigned ones.
  Word ordered(Word word) const { return static_cast<Word>(word ^ sign_); }

  double distance(Word from, Word to) const {
    from = ordered(from);
    to = ordered(to);
    return to < from ? -static_cast<double>(from - to) : static_cast<double>(to - from);
  }

  Word move(Word word, double offset) const {
    word = ordered(word);
    const auto room = static_cast<Word>(offset < 0 ? word : ~word);
    const Word length =
        std::abs(offset) < static_cast<double>(room) ? static_cast<Word>(std::abs(offset)) : room;
    return ordered(static_cast<Word>(offset < 0 ? word - length : word + length));
  }

  Word sign_;
  Weights weights_;
  Buffer<Word> anchors_;
  Sums distances_;
  bool is_first_ = false;
};

}  // namespace

std::unique_ptr<Mean> make_mean(const Tensor& like, Divisor divisor) {
  const DType dtype = value_type(like.dtype);
  const size_t count = count_values(like.dtype, like.shape);
  if (!is_float(dtype)) {
    return with_word(size_of(dtype), [&]<class Word>(Word) -> std::unique_ptr<Mean> {
      return std::make_unique<IntegerMean<Word>>(dtype, count, divisor);
    });
  }
  return with_real(dtype, [&]<class Real>(Real) -> std::unique_ptr<Mean> {
    if (divisor == Divisor::kElement) {
      return std::make_unique<FloatMean<Real, ElementMeans<Real>>>(dtype, count, divisor);
    }
    return std::make_unique<FloatMean<Real, Sums>>(dtype, count, divisor);
  });
}

}  // namespace shoestring
