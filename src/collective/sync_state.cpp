#include "collective/sync_state.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/text.h"
#include "packet/envelope.h"
#include "packet/fields.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr Envelope kEnvelope{"SHOY", 1, "Sync state"};

double read_amount(ByteReader& in) {
  const auto amount = in.fixed<double>();
  if (!std::isfinite(amount)) throw_malformed("an amount that is not finite");
  return amount;
}

SyncCounts read_counts(ByteReader& in) {
  SyncCounts counts{read_amount(in), read_amount(in), read_amount(in), read_amount(in),
                    read_amount(in), in.varint(),     in.varint(),     in.varint(),
                    in.varint(),     in.varint()};
  if (counts.budget < 0 || counts.debt < 0) throw_malformed("a negative budget or debt");
  counts.flights.resize(in.count());
  for (Flight& flight : counts.flights) flight = {read_amount(in), read_trailer(in)};
  counts.sizes.resize(in.count());
  for (PartSizes& sizes : counts.sizes) sizes = {{in.fixed<float>()}, in.fixed<float>()};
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
  for (const double amount :
       {counts.budget, counts.credit, counts.earned, counts.debt, counts.clock})
    out.fixed(amount);
  for (const uint64_t number :
       {counts.steps, counts.bytes_sent, counts.meetings, counts.left_out, counts.next_part})
    out.varint(number);
  out.varint(counts.flights.size());
  for (const Flight& flight : counts.flights) {
    out.fixed(flight.landing);
    write_trailer(out, flight.own);
  }
  out.varint(counts.sizes.size());
  for (const PartSizes& sizes : counts.sizes) {
    out.fixed(sizes.history.usual);
    out.fixed(sizes.unreported);
  }
  out.byte(counts.is_finished ? 1 : 0);
  out.varint(layout.size());
  for (const Tensor& tensor : layout) {
    out.text(tensor.name);
    write_layout(out, tensor);
  }
  for (const PackedWeights& own : tensors) out.raw(own.leads());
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
    const ByteSpan leads = in.raw(divide_up(tensor.size(), PackedWeights::kGroup));
    if (std::ranges::any_of(leads, [](uint8_t lead) { return lead > PackedWeights::kWholeLead; }))
      throw_malformed("a lead out of range");
    state.leads.push_back(leads);
  }
  in.expect_end();
  return state;
}

}  // namespace shoestring
