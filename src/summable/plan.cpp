#include "summable/plan.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/hash.h"
#include "base/text.h"
#include "base/values.h"
#include "shoestring/error.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

// A plan is a packet of a list: a table of numbers, and then the bases.
constexpr int64_t kVersion = 1;
constexpr size_t kHead = 6;
constexpr size_t kRow = 4;
constexpr double kBasisSnr = 20;  // dB. A direction then misses 1% of what it could carry.

void require(bool is_sound) {
  if (!is_sound) throw CorruptPacket("the bytes are not a plan for summable updates");
}

// Reads numbers one after another, each within its limits.
class TableReader {
 public:
  explicit TableReader(const Tensor& table) {
    require(table.dtype == DType::kInt64 && !table.positions);
    rest_ = {static_cast<const int64_t*>(table.data), table.size()};
  }

  template <class Number>
  Number next(Number least, Number most) {
    require(!rest_.empty());
    const int64_t number = rest_.front();
    rest_ = rest_.subspan(1);
    require(number >= static_cast<int64_t>(least) && number <= static_cast<int64_t>(most));
    return static_cast<Number>(number);
  }

 private:
  std::span<const int64_t> rest_;
};

Basis read_basis(const Tensor& tensor, const TensorPlan& plan) {
  require(tensor.dtype == DType::kFloat32 && tensor.shape == Shape{plan.rank, plan.lines.length()});
  Basis basis(plan.lines.length());
  basis.extend(finite_floats_of(tensor), plan.rank);
  require(basis.rank() == plan.rank);
  return basis;
}

}  // namespace

double TensorPlan::range() const { return std::exp2(log_range / 8.0); }

WordLayout SumPlan::layout_for(Precision precision) const {
  return precision == Precision::kDigit ? WordLayout::densest(senders, max_word)
                                        : WordLayout(senders, max_word, 1);
}

size_t SumPlan::words_for(Precision precision, size_t count) const {
  return precision == Precision::kTwoWords ? 2 * count : layout_for(precision).words_for(count);
}

size_t SumPlan::words() const {
  size_t total = 2 + words_for(Precision::kTwoWords, tallies());
  for (const TensorPlan& tensor : tensors) total += words_for(tensor.precision, tensor.count());
  return total;
}

uint64_t hash_layout(const Tensors& tensors) {
  Hasher hasher;
  for (const Tensor& tensor : tensors.items) {
    const std::string line = tensor.name + '\0' + describe(DType::kFloat32, tensor.shape);
    hasher.add(line.data(), line.size());
  }
  return hasher.digest() >> 1;
}

Lines rows_of(const Shape& shape) {
  const size_t size = count_values(DType::kFloat32, shape);
  const size_t rows = shape.size() < 2 || size == 0 ? 1 : shape.front();
  return {rows, size / rows};
}

std::vector<float> finite_floats_of(const Tensor& tensor) {
  if (tensor.dtype != DType::kFloat32 || tensor.positions)
    throw Error("tensor " + quote(tensor.name) + " must be dense float32");
  std::vector<float> values(tensor.size());
  if (!values.empty()) Values(tensor).copy(0, values.size(), values.data());
  // Sums of larger values could overflow.
  if (!std::ranges::all_of(values, [](float value) { return std::abs(value) < 1e30F; }))
    throw NonFinite("tensor " + quote(tensor.name) + " holds a NaN, an infinity or over 1e30");
  return values;
}

Bytes write_plan(const SumPlan& plan) {
  const auto number = [](auto value) { return static_cast<int64_t>(value); };
  std::vector<int64_t> table = {kVersion,           number(plan.model),
                                number(plan.round), number(plan.senders),
                                plan.max_word,      number(plan.is_private)};
  Tensors parts{{Tensor{}}, /*is_list=*/true};
  for (const TensorPlan& tensor : plan.tensors) {
    table.insert(table.end(), {number(tensor.lines.are_columns), number(tensor.rank),
                               number(tensor.precision), tensor.log_range});
    if (tensor.rank == 0) continue;
    parts.items.push_back(
        {.shape = {tensor.rank, tensor.lines.length()}, .data = tensor.basis.values().data()});
  }
  parts.items.front() = {.dtype = DType::kInt64, .shape = {table.size()}, .data = table.data()};
  return pack(parts, {}, {.snr = kBasisSnr, .effort = Effort::kFast});
}

SumPlan read_plan(ByteSpan bytes, const Tensors& model) {
  uint64_t limit = (1 << 20) + (8 * (kHead + (kRow * model.items.size())));
  for (const Tensor& tensor : model.items) limit += 4 * tensor.size();
  const Tensors parts = unpack(bytes, {}, {.max_decoded_bytes = limit});
  require(parts.is_list && !parts.items.empty());
  TableReader table(parts.items.front());
  if (table.next<int64_t>(0, INT64_MAX) != kVersion)
    throw Unsupported("the plan is from another release of shoestring");
  SumPlan plan;
  plan.model = table.next<uint64_t>(0, INT64_MAX);
  if (plan.model != hash_layout(model))
    throw Error("the update must have the names and shapes of the planner's model, in its order");
  plan.round = table.next<uint64_t>(0, INT64_MAX);
  plan.senders = table.next<size_t>(1, kMaxSenders);
  plan.max_word = table.next<uint32_t>(kLeastMaxWord, UINT32_MAX);
  plan.is_private = table.next(false, true);
  plan.check_word = static_cast<uint32_t>(hash(bytes) % plan.max_word);

  size_t next_part = 1;
  for (const Tensor& tensor : model.items) {
    TensorPlan& own = plan.tensors.emplace_back(rows_of(tensor.shape));
    own.lines.are_columns = table.next(false, true);
    own.rank = table.next<size_t>(0, std::min(own.lines.rows, own.lines.columns));
    own.precision = table.next(Precision::kDigit, Precision::kTwoWords);
    own.log_range = table.next(-kMaxLogRange, kMaxLogRange);
    if (own.rank == 0) continue;
    require(next_part < parts.items.size());
    own.basis = read_basis(parts.items[next_part++], own);
  }
  return plan;
}

}  // namespace shoestring
