#include "collective/trailer.h"

#include <cmath>

namespace shoestring {
namespace {

constexpr uint8_t kClosing = 1;
constexpr uint8_t kIdle = 2;
constexpr uint8_t kSudden = 4;

std::vector<uint64_t> lengthened(std::span<const uint64_t> sizes) {
  std::vector<uint64_t> longer(sizes.begin(), sizes.end());
  for (uint64_t& size : longer) size += kTrailerSize;
  return longer;
}

}  // namespace

void write_trailer(ByteWriter& out, const Trailer& trailer) {
  out.byte(trailer.number);
  out.byte((trailer.is_closing ? kClosing : 0) | (trailer.is_idle ? kIdle : 0) |
           (trailer.report.is_sudden ? kSudden : 0));
  out.fixed(trailer.credit);
  out.fixed(trailer.report.weight);
  out.fixed(trailer.report.size);
}

Trailer read_trailer(ByteReader& in) {
  const uint8_t number = in.byte();
  const uint8_t flags = in.byte();
  const Trailer trailer{number,
                        (flags & kClosing) != 0,
                        (flags & kIdle) != 0,
                        in.fixed<double>(),
                        {in.fixed<float>(), in.fixed<float>(), (flags & kSudden) != 0}};
  if (!std::isfinite(trailer.credit) || !is_weight(trailer.report.weight))
    throw_malformed("a rank's credit or weight out of range");
  return trailer;
}

AllToAll with_trailers(const AllToAll& transport, const Trailer& own, std::vector<Trailer>& all) {
  return [&](ByteSpan outgoing, auto sent, auto received) {
    ByteReader messages(outgoing);
    ByteWriter out;
    for (const uint64_t size : sent) {
      out.raw(messages.raw(size));
      write_trailer(out, own);
    }
    const Bytes incoming = transport(out.bytes(), lengthened(sent), lengthened(received));

    ByteReader in(incoming);
    ByteWriter bare;
    for (const uint64_t size : received) {
      bare.raw(in.raw(size));
      all.push_back(read_trailer(in));
    }
    in.expect_end();
    return bare.take();
  };
}

}  // namespace shoestring
