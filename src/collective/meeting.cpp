#include "collective/meeting.h"

#include <algorithm>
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

std::vector<Voice> voices_of(std::span<const Trailer> trailers) {
  std::vector<Report> reports(trailers.size());
  std::ranges::transform(trailers, reports.begin(), &Trailer::report);
  return voices_for(reports);
}

}  // namespace

PartMeeting::PartMeeting(Setting setting, size_t part, std::vector<double> updates, Trailer own)
    : setting_(std::move(setting)), part_(part), updates_(std::move(updates)), own_(own) {}

bool PartMeeting::is_finite() const { return std::isfinite(own_.report.size); }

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
  const AllToAll first = with_trailers(transport, own_, trailers_);
  transcript_ = round.exchange(
      [&](ByteSpan outgoing, auto sent, auto received) {
        return (trailers_.empty() ? first : transport)(outgoing, sent, received);
      },
      [&] { return voices_of(trailers_); });
  offered_.assign(round.offered().begin(), round.offered().end());
}

Landing PartMeeting::land(Sync::Weights weights, Gauge& gauge) const {
  if (!transcript_) throw Error("the meeting's exchange has failed, or has not been run");
  if (std::ranges::count(trailers_, own_.number, &Trailer::number) != std::ssize(trailers_))
    throw Error("the ranks are at different meetings; load states that were saved together");
  if (std::ranges::all_of(trailers_, &Trailer::is_idle)) return Landing::kAllIdle;
  const Part& part = setting_.plan->parts[part_];
  const size_t count = part.bucket.values;
  const Buffer<float> memory = allocate<float>(2 * count);
  const std::span to_shared(memory.get(), count);
  const std::span to_residual(memory.get() + count, count);
  replay(part.bucket, setting_.options, *transcript_, setting_.plan->rule.gain, to_shared,
         to_residual);

  const std::vector<size_t> offsets = offsets_of(part);
  const bool is_heard = transcript_->voices[setting_.options.rank].is_heard;
  parallel_for(part.slabs.size(), threads_for(count, setting_.options.threads), [&](size_t i) {
    const Slab& slab = part.slabs[i];
    const double unsent = (*setting_.tensors)[slab.tensor].add(
        slab.first, weights[i], to_shared.subspan(offsets[i], slab.count), is_heard ? 1 : 0,
        to_residual.subspan(offsets[i], slab.count));
    if (is_heard) gauge.note(part.rows[i], {updates_[i], offered_[i], unsent});
  });
  return is_heard ? Landing::kHeard : Landing::kLeftOut;
}

}  // namespace shoestring
