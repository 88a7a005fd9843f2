#include "collective/sync_state.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "base/text.h"
#include "packet/envelope.h"
#include "packet/fields.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr Envelope kEnvelope{"SHOY", 1, "Sync state"};
static_assert(sizeof(PackedWeights::Group) == 3);

template <class T>
ByteSpan bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const uint8_t*>(values.data()), values.size_bytes()};
}

template <class T>
void read_into(std::span<T> values, ByteReader& in) {
  if (!values.empty())
    std::memcpy(values.data(), in.raw(values.size_bytes()).data(), values.size_bytes());
}

double read_amount(ByteReader& in) {
  const auto amount = in.fixed<double>();
  if (!std::isfinite(amount)) throw_malformed("a number of bytes that is not finite");
  return amount;
}

SyncCounts read_counts(ByteReader& in) {
  SyncCounts counts{read_amount(in), read_amount(in), read_amount(in),
                    in.varint(),     in.varint(),     in.varint()};
  if (counts.budget < 0) throw_malformed("a negative budget");
  counts.landing_steps.resize(in.count());
  for (uint64_t& step : counts.landing_steps) step = in.varint();
  counts.is_finished = in.byte() != 0;
  return counts;
}

}  // namespace

Bytes save_state(const SyncCounts& counts, std::span<const PackedWeights> tensors,
                 std::span<const Tensor> layout, const SyncOptions& options) {
  ByteWriter out;
  kEnvelope.begin(out);
  out.varint(options.rank);
  out.varint(options.ranks);
  for (const double amount : {counts.budget, counts.credit, counts.earned}) out.fixed(amount);
  for (const uint64_t number : {counts.steps, counts.bytes_sent, counts.next_part})
    out.varint(number);
  out.varint(counts.landing_steps.size());
  for (const uint64_t step : counts.landing_steps) out.varint(step);
  out.byte(counts.is_finished ? 1 : 0);
  out.varint(layout.size());
  for (const Tensor& tensor : layout) {
    out.text(tensor.name);
    write_layout(out, tensor);
  }
  size_t size = out.bytes().size() + kChecksumSize;
  for (const PackedWeights& own : tensors)
    size += own.groups().size_bytes() + own.words().size_bytes();
  out.reserve(size);
  for (const PackedWeights& own : tensors) {
    out.raw(bytes_of(own.groups()));
    out.raw(bytes_of(own.words()));
  }
  return sealed(std::move(out));
}

SyncState load_sync_state(ByteSpan saved, std::span<const Tensor> layout,
                          const SyncOptions& options) {
  ByteReader in = kEnvelope.open(saved);
  const uint64_t rank = in.varint();
  const uint64_t ranks = in.varint();
  if (rank != options.rank || ranks != options.ranks) {
    throw Error("this state is of rank " + std::to_string(rank) + " among " +
                std::to_string(ranks) + ", not of rank " + std::to_string(options.rank) +
                " among " + std::to_string(options.ranks) + "; each rank saves and loads its own");
  }
  SyncState state{read_counts(in), {}};
  if (const uint64_t count = in.varint(); count != layout.size()) {
    throw Error("this state is of a model with " + std::to_string(count) +
                " trained tensors, not " + std::to_string(layout.size()));
  }
  for (const Tensor& tensor : layout) {
    Tensor found{.name = in.text()};
    read_layout(in, found);
    if (found.name != tensor.name || found.dtype != tensor.dtype || found.shape != tensor.shape) {
      throw Error("this state is of another model, which does not have " + quote(tensor.name) +
                  " in this place, shape and dtype");
    }
  }
  for (const Tensor& tensor : layout) {
    PackedWeights& own = state.tensors.emplace_back(tensor.dtype, tensor.size());
    read_into(own.groups(), in);
    read_into(own.words(), in);
    if (!std::ranges::all_of(own.groups(), PackedWeights::is_valid))
      throw_malformed("an exponent or a lead out of range");
  }
  in.expect_end();
  return state;
}

}  // namespace shoestring
