#include "collective/message.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/bytes.h"
#include "base/text.h"
#include "encode/packer.h"
#include "shoestring/error.h"
#include "shoestring/packet.h"

namespace shoestring {
namespace {

size_t room_in(size_t size) { return size - 1 - varint_size(size); }

Bytes padded(SlotKind kind, ByteSpan content, size_t size) {
  ByteWriter out;
  out.byte(static_cast<uint8_t>(kind));
  out.sized(content);
  Bytes slot = out.take();
  slot.resize(size);
  return slot;
}

// An optimizer such as Adam takes steps of one size, however small a tensor's gradient is. So one
// that is smaller than usual counts as if it were of the usual size. Those that are larger keep
// their lead: they are mostly vectors, which cost little and on which the loss hangs most.
//
// Sizes leave out the residual, so a tensor's claim grows while it waits.
void set_scales(Jobs jobs, std::vector<double> sizes) {
  constexpr double kLargestClaim = 64;
  double energy = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    sizes[i] = std::max(sizes[i], jobs[i]->root_mean_square() / kLargestClaim);
    energy += sizes[i] * sizes[i] * static_cast<double>(jobs[i]->tiling.values());
  }
  const double usual = std::sqrt(energy / static_cast<double>(values_in(jobs)));
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i]->peak > 0) jobs[i]->scale = std::min(sizes[i] / usual, 1.0);
  }
}

}  // namespace

Bytes write_slot(SlotKind kind, std::string_view cause, size_t size) {
  cause = cause.substr(0, room_in(size));
  return padded(kind, Bytes(cause.begin(), cause.end()), size);
}

Bytes pack_slot(const Share& share, std::span<const float> values, std::span<const double> sizes,
                const AllReduceOptions& options) {
  Tensors tensors;
  std::vector<double> sent_sizes;
  for (size_t i = 0; i < share.pieces.size(); ++i) {
    if (sizes[i] == 0) continue;
    sent_sizes.push_back(sizes[i]);
    const Piece& piece = share.pieces[i];
    tensors.items.push_back(
        {std::to_string(i), DType::kFloat32, piece.shape, &values[piece.offset]});
  }
  if (tensors.items.empty()) return padded(SlotKind::kPacket, {}, share.slot_size);
  const PackOptions settings{.max_bytes = room_in(share.slot_size),
                             .effort = options.effort,
                             .roles = Role::kGradient,
                             .threads = options.threads};
  Packer packer(tensors, nullptr, settings);
  set_scales(packer.all(), std::move(sent_sizes));
  Bytes packet;
  packer.write({}, resizing(packet));
  return padded(SlotKind::kPacket, packet, share.slot_size);
}

Slot::Slot(ByteSpan bytes, const Share& share, size_t rank, int threads)
    : share_(&share), pieces_(share.pieces.size()) {
  ByteReader in(bytes);
  const uint8_t kind = in.byte();
  const ByteSpan content = in.sized();
  if (kind > static_cast<uint8_t>(SlotKind::kFailure)) throw_newer("a rank's message");
  if (kind == static_cast<uint8_t>(SlotKind::kFailure)) {
    const std::string cause(content.begin(), content.end());
    throw Error("rank " + std::to_string(rank) + " has failed" +
                (is_utf8(cause) ? ": " + quote(cause) : ""));
  }
  is_overflow_ = kind == static_cast<uint8_t>(SlotKind::kOverflow);
  if (content.empty()) return;

  UnpackOptions options{.max_decoded_bytes = 0, .threads = threads};
  for (const Piece& piece : share.pieces) options.max_decoded_bytes += piece.count * sizeof(float);
  decoded_ = unpack(content, nullptr, options);
  size_t i = 0;
  for (const Tensor& tensor : decoded_.items) {
    while (i < pieces_.size() && tensor.name != std::to_string(i)) ++i;
    if (i == pieces_.size() || tensor.shape != share.pieces[i].shape ||
        tensor.dtype != DType::kFloat32 || tensor.positions) {
      throw CorruptPacket("rank " + std::to_string(rank) + " has other tensors than this one");
    }
    pieces_[i] = static_cast<const float*>(tensor.data);
  }
}

void Slot::add_to(std::span<float> sums, float factor) const {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (!holds(i)) continue;
    const float* values = pieces_[i];
    const std::span own = sums.subspan(share_->pieces[i].offset, share_->pieces[i].count);
    for (size_t j = 0; j < own.size(); ++j) own[j] += values[j] * factor;
  }
}

}  // namespace shoestring
