#include "decode/limits.h"

#include <algorithm>
#include <string>

#include "base/text.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr const char* kRemedy = "; raise max_decoded_bytes if you trust the packet";

// Work is counted in multiplications.
constexpr double kWorkPerAllowedByte = 4;
constexpr double kWorkPerPacketByte = 1 << 20;

double work_of(const ReadEntry& entry) {
  if (entry.is_bounded_by_base()) return 0;
  const DecodingWork work = entry.codec_row().count_work({entry.tensor, entry.context});
  return (entry.tied_to ? 0 : work.to_open) + work.for_all_tiles;
}

double decoded_size(const ReadEntry& entry, SparseTiles sparse) {
  if (!entry.codec_row().is_sparse || sparse == SparseTiles::kDense)
    return static_cast<double>(entry.tensor.nbytes());
  return static_cast<double>(entry.context.size() + (entry.head.count * sizeof(uint64_t)));
}

}  // namespace

void check_decoded_size(double nbytes, uint64_t max_decoded_bytes) {
  if (nbytes <= static_cast<double>(max_decoded_bytes)) return;
  throw Unsupported("the tensors would take " + describe(nbytes) + " bytes, over the limit of " +
                    std::to_string(max_decoded_bytes) + kRemedy);
}

void check_decoding_work(std::span<const ReadEntry> entries, uint64_t max_decoded_bytes) {
  // A cap that just fits the tensors must not refuse an honest packet of them.
  const uint64_t allowed = std::max(max_decoded_bytes, UnpackOptions().max_decoded_bytes);
  double limit = kWorkPerAllowedByte * static_cast<double>(allowed);
  double work = 0;
  for (const ReadEntry& entry : entries) {
    if (entry.codec_row().count_work == nullptr) continue;
    limit += kWorkPerPacketByte * static_cast<double>(entry.tied_to ? 0 : entry.context.size());
    naming(entry, [&] { work += work_of(entry); });
  }
  if (work <= limit) return;
  throw Unsupported("the packet is too small for the work that it asks: its low-rank parts take " +
                    describe(work) + " multiplications, over the limit of " + describe(limit) +
                    kRemedy);
}

void check_limits(const Packet& packet, SparseTiles sparse, uint64_t max_decoded_bytes) {
  double nbytes = 0;
  for (const ReadEntry& entry : packet.entries) {
    if (!entry.is_bounded_by_base()) nbytes += decoded_size(entry, sparse);
  }
  check_decoded_size(nbytes, max_decoded_bytes);
  check_decoding_work(packet.entries, max_decoded_bytes);
}

}  // namespace shoestring
