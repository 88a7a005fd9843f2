// An input is read as a hivemind message, and as a count, a share and CE-FedAvg's index code.
#include "fuzz.h"

namespace shoestring {

void fuzz(ByteSpan input) {
  is_accepted([&] { from_hivemind(input); });
  if (input.size() < 2) return;
  const double dropped = input[1] / 256.0;
  const std::vector<uint64_t> indices = from_golomb(input.subspan(2), input[0], dropped);
  require(from_golomb(to_golomb(indices, dropped).bytes, input[0], dropped) == indices,
          "indices read back as they were written");
}

}  // namespace shoestring
