#include "collective/message.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "base/bytes.h"
#include "base/text.h"
#include "collective/magnitudes.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

size_t room_in(size_t size) { return size - 1 - varint_size(size); }

Bytes padded(MessageKind kind, ByteSpan content, size_t size) {
  ByteWriter out;
  out.byte(static_cast<uint8_t>(kind));
  out.sized(content);
  Bytes message = out.take();
  message.resize(size);
  return message;
}

// An optimizer such as Adam takes steps of one size, however small a tensor's gradient is. So the
// error of a gradient that is smaller than usual is scaled up to count as much as the others'.
// Larger gradients are not scaled down: they are mostly vectors, which cost little and on which the
// loss depends most.
//
// `magnitudes` leave out the residual. So the longer a tensor goes unsent, the more its error
// counts.
void set_gradient_scales(Jobs jobs, std::vector<double> magnitudes) {
  constexpr double kMostResidual = 64;
  double energy = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    magnitudes[i] = std::max(magnitudes[i], jobs[i]->root_mean_square() / kMostResidual);
    energy += magnitudes[i] * magnitudes[i] * static_cast<double>(jobs[i]->tiling.values());
  }
  const double usual = std::sqrt(energy / static_cast<double>(values_in(jobs)));
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i]->survey.peak > 0) jobs[i]->weighting.scale = std::min(magnitudes[i] / usual, 1.0);
  }
}

// An owner has no magnitude for a piece that only others have moved.
void set_move_scales(Jobs jobs, std::vector<double> magnitudes) {
  std::ranges::replace(magnitudes, kUnknownMagnitude, 1.0);
  const double most = std::ranges::max(magnitudes);
  for (size_t i = 0; i < jobs.size(); ++i) jobs[i]->weighting.scale = magnitudes[i] / most;
}

// The packet has no base, so values that a tile leaves out add nothing.
class SumSink final : public Sink {
 public:
  SumSink(Sums sums, size_t offset)
      : sums_(&sums.bucket[offset]),
        senders_(sums.senders.empty() ? nullptr : &sums.senders[offset]),
        factor_(sums.factor) {}

  void put(const Run& run, const void* values) override {
    const auto* floats = static_cast<const float*>(values);
    float* own = sums_ + run.position;
    const float factor = factor_;
    for (size_t i = 0; i < run.count; ++i) own[i] += floats[i] * factor;
    if (senders_ == nullptr) return;
    uint8_t* senders = senders_ + run.position;
    for (size_t i = 0, count = run.count; i < count; ++i)
      senders[i] = counted(senders[i], floats[i]);
  }

  void keep_base() override {}

  void change(const Changes& changes) override {
    const auto* floats = static_cast<const float*>(changes.values);
    for (size_t i = 0; i < changes.count; ++i) sums_[changes.positions[i]] += floats[i] * factor_;
    for (size_t i = 0; senders_ != nullptr && i < changes.count; ++i)
      senders_[changes.positions[i]] = counted(senders_[changes.positions[i]], floats[i]);
  }

 private:
  static uint8_t counted(uint8_t senders, float value) {
    return static_cast<uint8_t>(senders + (value != 0 && senders != UINT8_MAX ? 1 : 0));
  }

  float* sums_;
  uint8_t* senders_;
  float factor_;
};

}  // namespace

Bytes write_refusal(MessageKind kind, std::string_view cause, size_t size) {
  cause = cause.substr(0, room_in(size));
  return padded(kind, Bytes(cause.begin(), cause.end()), size);
}

OutgoingMessage::OutgoingMessage(const Share& share, std::span<float> values,
                                 std::span<const double> magnitudes,
                                 const AllReduceOptions& options)
    : options_{.max_bytes = room_in(share.message_size),
               .effort = options.effort,
               .roles = Role::kGradient,
               .threads = options.threads} {
  const bool are_moves = options.local_steps > 0;
  if (are_moves) options_.effort = Effort::kFast;
  std::vector<double> sent_magnitudes;
  bool may_join = false;  // the last tensor
  for (size_t i = 0; i < share.pieces.size(); ++i) {
    if (magnitudes[i] == 0) continue;
    const Piece& piece = share.pieces[i];
    const bool is_flat = are_moves && !is_drifting(piece, values);
    // Moves are sent so sparsely that a header for each would take a fifth of a small message.
    if (std::exchange(may_join, is_flat) && is_flat && magnitudes[i] == magnitudes[i - 1]) {
      tensors_.items.back().shape[0] += piece.count;
      continue;
    }
    if (are_moves && !is_flat) options_.effort = Effort::kBest;
    offsets_.push_back(piece.offset);
    tensors_.items.push_back({std::to_string(i), DType::kFloat32,
                              is_flat ? Shape{piece.count} : piece.shape, &values[piece.offset]});
    sent_magnitudes.push_back(magnitudes[i]);
  }
  ByteSpan packet;
  if (!offsets_.empty()) {
    InPlaceFeedback& feedback = feedback_.emplace(tensors_, options_);
    for (TensorJob* job : feedback.jobs()) job->update.prefers_speed |= share.prefers_speed;
    (are_moves ? set_move_scales : set_gradient_scales)(feedback.jobs(),
                                                        std::move(sent_magnitudes));
    packet = feedback.pack();
  }
  bytes_ = padded(MessageKind::kPacket, packet, share.message_size);
}

void OutgoingMessage::subtract(std::optional<Sums> sums) {
  if (!feedback_) return;
  feedback_->subtract([&](const CodedTile& coded, const DecodedTile& decoded) {
    if (!sums) return;
    SumSink sink(*sums, offsets_[coded.entry]);
    coded.tile.for_each_run([&](const Run& run) { sink.put(run, decoded[run]); });
  });
}

IncomingMessage::IncomingMessage(ByteSpan bytes, const Share& share, size_t rank, int threads) {
  ByteReader in(bytes);
  const auto kind = static_cast<MessageKind>(in.byte());
  const ByteSpan content = in.sized();
  if (kind > MessageKind::kFailure) throw_newer("a rank's message");
  if (kind == MessageKind::kFailure) {
    const std::string cause(content.begin(), content.end());
    throw Error("rank " + std::to_string(rank) + " has failed" +
                (is_utf8(cause) ? ": " + quote(cause) : ""));
  }
  is_finite_ = kind != MessageKind::kNonFinite;
  if (content.empty()) return;

  const Decoder& decoder = decoder_.emplace(content, DecodeContext{.threads = threads});
  size_t i = 0;
  for (const ReadEntry& entry : decoder.entries()) {
    const Tensor& tensor = entry.tensor;
    while (i < share.pieces.size() && tensor.name != std::to_string(i)) ++i;
    const size_t first = i;
    uint64_t count = 0;
    while (i < share.pieces.size() && count < tensor.size())
      count += share.pieces[pieces_.emplace_back(i++)].count;
    if (i == first || (tensor.shape != share.pieces[first].shape && tensor.shape != Shape{count}) ||
        tensor.dtype != DType::kFloat32 || entry.codec_row().is_sparse) {
      throw CorruptPacket("rank " + std::to_string(rank) + " has other tensors than this one");
    }
    offsets_.push_back(share.pieces[first].offset);
  }
}

void IncomingMessage::add_to(Sums sums) const {
  if (!decoder_) return;
  const std::vector<CodedTile> tiles = decoder_->open_tiles(SparseTiles::kNone);
  decoder_->for_each_tile(tiles, [&](size_t i) {
    SumSink sink(sums, offsets_[tiles[i].entry]);
    tiles[i].decode(sink);
  });
}

}  // namespace shoestring
