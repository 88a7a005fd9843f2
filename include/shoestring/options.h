// What a caller can ask of the encoder and the decoder.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "shoestring/policy.h"
#include "shoestring/role.h"

namespace shoestring {

// Under a budget, kBest looks for low-rank structure, and never has more error than kFast, which
// is several times quicker.
enum class Effort : uint8_t { kBest = 0, kFast = 1 };

// Throws Error, listing the valid names.
Effort parse_effort(std::string_view name);

// Set at most one of the four budgets. With none, and no policy, packing is bit-exact.
struct PackOptions {
  // Hard caps on the whole packet, headers included. The encoder seeks the least error within.
  std::optional<uint64_t> max_bytes{};
  std::optional<double> ratio{};  // the cap is the tensors' own bytes divided by this
  std::optional<double> bits{};   // the cap is this many bits for each element
  // A floor in dB on each lossy tensor's difference. The encoder seeks the fewest bytes above it.
  std::optional<double> snr{};

  Effort effort = Effort::kBest;
  Roles roles{};
  Policy policy{};  // the budget is for what this leaves to "auto", and a cap counts the rest too
  int threads = 1;  // the packet does not depend on it
};

struct UnpackOptions {
  // A packet states the shapes of its tensors that have no twin in a base. It is refused, before
  // anything is allocated, if those would take more than this. It also bounds the work of decoding.
  uint64_t max_decoded_bytes = uint64_t{8} << 30;
  int threads = 1;  // the result does not depend on it
};

}  // namespace shoestring
