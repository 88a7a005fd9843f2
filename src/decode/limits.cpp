#include "decode/limits.h"

#include <algorithm>
#include <string>

#include "base/text.h"
#include "codecs/lowrank/factors.h"
#include "decode/tiles.h"
#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr const char* kRemedy = "; raise max_decoded_bytes if you trust the packet";

// Work is counted in multiplications. Only a low-rank part takes more than a few for each value.
constexpr double kWorkToReadAFactorValue = 256;
constexpr double kWorkPerAllowedByte = 4;
constexpr double kWorkPerPacketByte = 1 << 20;

double work_of(const ReadEntry& entry) {
  if (entry.is_bounded_by_base() || !find_codec(entry.codec).factored) return 0;
  const Tiling tiling(entry.tensor.dtype, entry.tensor.shape);
  const auto lines = static_cast<double>(entry.tied_to ? 0 : tiling.rows() + tiling.columns());
  return static_cast<double>(read_rank(entry.factors, tiling)) *
         (static_cast<double>(tiling.values()) + (lines * kWorkToReadAFactorValue));
}

}  // namespace

void check_decoded_size(double nbytes, uint64_t max_decoded_bytes) {
  if (nbytes <= static_cast<double>(max_decoded_bytes)) return;
  throw Unsupported("the tensors would take " + describe(nbytes) + " bytes, over the limit of " +
                    std::to_string(max_decoded_bytes) + kRemedy);
}

void check_decoding_work(const Packet& packet, uint64_t max_decoded_bytes) {
  // A cap that just fits the tensors must not refuse an honest packet of them.
  const uint64_t allowed = std::max(max_decoded_bytes, UnpackOptions().max_decoded_bytes);
  double limit = kWorkPerAllowedByte * static_cast<double>(allowed);
  double work = 0;
  for (const ReadEntry& entry : packet.entries) {
    limit += kWorkPerPacketByte * static_cast<double>(entry.tied_to ? 0 : entry.factors.size());
    naming(entry, [&] { work += work_of(entry); });
  }
  if (work <= limit) return;
  throw Unsupported("the packet is too small for the work that it asks: its low-rank parts take " +
                    describe(work) + " multiplications, over the limit of " + describe(limit) +
                    kRemedy);
}

}  // namespace shoestring
