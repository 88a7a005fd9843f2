#include "decode/inspect.h"

#include <string>
#include <utility>

namespace shoestring {
namespace {

std::string codec_of(const ReadEntry& entry) {
  const std::string_view name = entry.tied_to ? "tied" : entry.codec_row().name;
  if (entry.domain.log_offset && !entry.tied_to) return "log+" + std::string(name);
  return entry.tied_to || entry.codec_row().is_sparse ? std::string(name)
                                                      : entry.head.describe(name);
}

}  // namespace

PacketInfo describe_packet(Packet packet, uint64_t nbytes, const BaseRef& base, Names names,
                           int threads) {
  const bool is_described = !packet.header.base || static_cast<bool>(base);
  if (is_described)
    bind_base(packet, open_base(packet.header.base ? base : BaseRef(), threads).get(), names);

  PacketInfo info{nbytes, std::nullopt, std::move(packet.header.extras), {}, packet.header.result};
  if (packet.header.base) info.base_fingerprint = packet.header.base->fingerprint;
  for (const ReadEntry& entry : packet.entries) {
    if (entry.is_rim) {
      info.entries.back().nbytes += entry.nbytes;
      continue;
    }
    EntryInfo& listed = info.entries.emplace_back();
    if (is_described || !entry.slot) {
      listed.name = entry.tensor.name;
      listed.dtype = entry.tensor.dtype;
      listed.shape = entry.whole().shape;
    }
    listed.role = entry.role;
    listed.codec = codec_of(entry);
    listed.nbytes = entry.nbytes;
  }
  return info;
}

PacketInfo inspect(ByteSpan packet, const BaseRef& base, int threads) {
  return describe_packet(read_packet(packet), packet.size(), base, Names::kReceivers, threads);
}

}  // namespace shoestring
