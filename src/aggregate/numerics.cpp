#include "shoestring/numerics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "aggregate/mean.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "base/text.h"
#include "codecs/arithmetic.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

// Reads a dense tensor of any dtype as Reals, a block at a time. With nullptr, it reads zeros.
template <class Real>
class RealReader {
 public:
  explicit RealReader(const Tensor* tensor)
      : dtype_(tensor != nullptr ? value_type(tensor->dtype) : DType::kFloat32),
        values_(tensor != nullptr ? Values(*tensor) : Values()) {}

  // The pointer holds until the next call.
  const Real* read(const Run& run) {
    const void* values = values_.read(run.position, run.count, scratch_[0]);
    if (!values_.present() || (is_float(dtype_) && size_of(dtype_) == sizeof(Real)))
      return static_cast<const Real*>(values);
    if (is_float(dtype_)) {
      const float* floats = as_real<float>(dtype_, values, run.count, scratch_[1]);
      std::copy_n(floats, run.count, reals_.begin());
      return reals_.data();
    }
    with_word(size_of(dtype_), [&]<class Word>(Word) {
      const bool is_signed = traits(dtype_).kind == Kind::kSigned;
      for (size_t i = 0; i < run.count; ++i) {
        reals_[i] = is_signed ? static_cast<Real>(load<std::make_signed_t<Word>>(values, i))
                              : static_cast<Real>(load<Word>(values, i));
      }
    });
    return reals_.data();
  }

 private:
  DType dtype_;
  Values values_;
  std::array<Block, 2> scratch_;
  std::array<Real, kBlock> reals_;
};

struct TilePair {
  const Tensor* one;
  const Tensor* other;  // or nullptr
  Tile tile;
};

double distance_within(const TilePair& pair) {
  const auto is_wide = [](const Tensor* tensor) {
    return tensor != nullptr && value_type(tensor->dtype) == DType::kFloat64;
  };
  const DType real = is_wide(pair.one) || is_wide(pair.other) ? DType::kFloat64 : DType::kFloat32;
  return with_real(real, [&]<class Real>(Real) {
    RealReader<Real> one(pair.one);
    RealReader<Real> other(pair.other);
    double sum = 0;
    pair.tile.for_each_run([&](const Run& run) {
      sum = std::hypot(sum, distance(one.read(run), other.read(run), run.count));
    });
    return sum;
  });
}

void check_not_sparse(const Tensor& tensor) {
  if (tensor.positions) throw Unsupported("tensor " + quote(tensor.name) + " must be dense");
}

template <class Visit>
void for_each_run_of(const Tensor& tensor, const Visit& visit) {
  const size_t count = count_values(tensor.dtype, tensor.shape);
  for (size_t first = 0; first < count; first += kBlock)
    visit(Run{first, first, std::min(kBlock, count - first)});
}

void average_integers(std::span<const Tensor> tensors, std::span<const double> weights,
                      const Tensor& out) {
  const std::unique_ptr<Mean> mean = make_mean(out, Divisor::kTensor);
  Block scratch;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Values values(tensors[i]);
    mean->begin(weights[i], /*nonnegative=*/false);
    for_each_run_of(out, [&](const Run& run) {
      mean->add(run, values.read(run.position, run.count, scratch), zeros());
    });
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for_each_run_of(
      out, [&](const Run& run) { mean->finish(run, zeros(), total, writable(out, run.position)); });
}

template <class Real>
void average_floats(std::span<const Tensor> tensors, std::span<const double> weights,
                    const Tensor& out) {
  const DType dtype = value_type(out.dtype);
  std::vector<RealReader<double>> readers;
  readers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) readers.emplace_back(&tensor);
  const Values first(tensors[0]);
  for_each_run_of(out, [&](const Run& run) {
    // A running mean, so that equal values keep their bits.
    std::array<double, kBlock> means{};
    std::array<double, kBlock> totals{};
    for (size_t k = 0; k < readers.size(); ++k) {
      const double* values = readers[k].read(run);
      for (size_t i = 0; i < run.count; ++i) {
        if (!std::isfinite(values[i])) continue;
        if (totals[i] == 0) means[i] = values[i];
        totals[i] += weights[k];
        means[i] = std::lerp(means[i], values[i], weights[k] / totals[i]);
      }
    }
    std::array<Real, kBlock> reals;
    std::transform(means.begin(), means.begin() + static_cast<ptrdiff_t>(run.count), reals.begin(),
                   [](double mean) { return static_cast<Real>(mean); });
    from_real(dtype, reals.data(), run.count, writable(out, run.position));
    for (size_t i = 0; i < run.count; ++i) {
      if (totals[i] == 0) first.copy(run.position + i, 1, writable(out, run.position + i));
    }
  });
}

}  // namespace

double distance(const Tensors& tensors, const Tensors* others, int threads) {
  check_threads(threads);
  const Tensors ones = checked(tensors);
  const Tensors theirs = others != nullptr ? checked(*others) : Tensors();
  const NameIndex names = index_names(theirs);
  std::vector<TilePair> pairs;
  uint64_t values = 0;
  for (const Tensor& one : ones.items) {
    if (!is_float(value_type(one.dtype))) continue;
    const Tiling tiling(one.dtype, one.shape);
    const Tensor* other = nullptr;
    if (others != nullptr) {
      const auto found = names.find(one.name);
      if (found == names.end()) throw Error("the others have no tensor " + quote(one.name));
      other = &theirs.items[found->second];
      if (other->shape != one.shape || count_values(other->dtype, one.shape) != tiling.values())
        throw Error(describe_mismatch(one, *other, "among the others"));
      check_not_sparse(*other);
    }
    check_not_sparse(one);
    for (size_t i = 0; i < tiling.size(); ++i) pairs.push_back({&one, other, tiling[i]});
    values += tiling.values();
  }
  std::vector<double> distances(pairs.size());
  parallel_for(pairs.size(), threads_for(values, threads),
               [&](size_t i) { distances[i] = distance_within(pairs[i]); });
  return std::accumulate(distances.begin(), distances.end(), 0.0,
                         [](double sum, double next) { return std::hypot(sum, next); });
}

Tensor average(std::span<const Tensor> tensors, std::span<const double> weights) {
  const DefaultFloatMode mode;
  const bool are_sound = std::ranges::all_of(weights, [](double weight) { return weight > 0; }) &&
                         std::isfinite(std::accumulate(weights.begin(), weights.end(), 0.0));
  if (tensors.empty() || weights.size() != tensors.size() || !are_sound)
    throw Error("a mean needs some tensors, and a finite weight above 0 for each");
  for (const Tensor& tensor : tensors) {
    check_not_sparse(checked({{tensor}}).items[0]);
    if (!have_same_layout(tensor, tensors[0]))
      throw Error(describe_mismatch(tensor, tensors[0], "in the first"));
  }
  Tensor out = allocate_tensors({{tensors[0]}}).items[0];
  if (const DType dtype = value_type(out.dtype); is_float(dtype)) {
    with_real(dtype, [&]<class Real>(Real) { average_floats<Real>(tensors, weights, out); });
  } else {
    average_integers(tensors, weights, out);
  }
  return out;
}

}  // namespace shoestring
