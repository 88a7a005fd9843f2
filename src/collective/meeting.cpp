#include "collective/meeting.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "base/bytes.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

std::vector<size_t> offsets_of(const Part& part) {
  std::vector<size_t> offsets = {0};
  for (const Slab& slab : part.slabs) offsets.push_back(offsets.back() + slab.count);
  return offsets;
}

}  // namespace

PartMeeting::PartMeeting(Setting setting, size_t part, std::vector<double> updates, Trailer own)
    : setting_(std::move(setting)), part_(part), updates_(std::move(updates)), own_(own) {}

uint64_t PartMeeting::bytes_sent() const {
  const AllReduceOptions& options = setting_.options;
  return setting_.plan->parts[part_].bucket.bytes_sent(options.rank, options.ranks) +
         ((options.ranks - 1) * kTrailerSize);
}

void PartMeeting::exchange(const AllToAll& transport) {
  const DefaultFloatMode mode;
  const Uninterrupted for_the_other_ranks;
  const Part& part = setting_.plan->parts[part_];
  const std::vector<size_t> offsets = offsets_of(part);
  const Buffer<float> memory = allocate<float>(part.bucket.values);
  const std::span values(memory.get(), part.bucket.values);
  for (size_t i = 0; i < part.slabs.size(); ++i) {
    const Slab& slab = part.slabs[i];
    (*setting_.tensors)[slab.tensor].read_residual(slab.first,
                                                   values.subspan(offsets[i], slab.count));
  }

  Round round(part.bucket, setting_.options, values, measure_moves(part.bucket, values));
  if (std::ranges::any_of(updates_, [](double energy) { return std::isnan(energy); }))
    round.refuse();
  bool is_first = true;
  transcript_ = round.exchange([&](ByteSpan outgoing, auto sent, auto received) {
    return std::exchange(is_first, false) ? send_with_trailers(transport, outgoing, sent, received)
                                          : transport(outgoing, sent, received);
  });
  offered_.assign(round.offered().begin(), round.offered().end());
}

Bytes PartMeeting::send_with_trailers(const AllToAll& transport, ByteSpan outgoing,
                                      std::span<const uint64_t> sent,
                                      std::span<const uint64_t> received) {
  const auto lengthened = [](std::span<const uint64_t> sizes) {
    std::vector<uint64_t> longer(sizes.begin(), sizes.end());
    for (uint64_t& size : longer) size += kTrailerSize;
    return longer;
  };
  ByteReader messages(outgoing);
  ByteWriter out;
  for (const uint64_t size : sent) {
    out.raw(messages.raw(size));
    out.byte(own_.is_closing ? 1 : 0);
    out.fixed(own_.credit);
  }
  const Bytes incoming = transport(out.bytes(), lengthened(sent), lengthened(received));

  ByteReader in(incoming);
  ByteWriter bare;
  consensus_ = own_;
  for (const uint64_t size : received) {
    bare.raw(in.raw(size));
    consensus_.is_closing &= in.byte() != 0;
    consensus_.credit = std::max(consensus_.credit, in.fixed<double>());
  }
  in.expect_end();
  return bare.take();
}

void PartMeeting::land(Sync::Weights weights, Gauge& gauge) const {
  if (!transcript_) throw Error("the meeting's exchange has failed, or has not been run");
  const Part& part = setting_.plan->parts[part_];
  const size_t count = part.bucket.values;
  const Buffer<float> memory = allocate<float>(2 * count);
  const std::span to_shared(memory.get(), count);
  const std::span to_residual(memory.get() + count, count);
  replay(part.bucket, setting_.options, *transcript_, setting_.plan->rule.gain, to_shared,
         to_residual);

  const std::vector<size_t> offsets = offsets_of(part);
  parallel_for(part.slabs.size(), threads_for(count, setting_.options.threads), [&](size_t i) {
    const Slab& slab = part.slabs[i];
    const double unsent = (*setting_.tensors)[slab.tensor].add(
        slab.first, weights[i], to_shared.subspan(offsets[i], slab.count),
        to_residual.subspan(offsets[i], slab.count));
    gauge.note(part.rows[i], {updates_[i], offered_[i], unsent});
  });
}

}  // namespace shoestring
