// What a caller can ask of the encoder and the decoder.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace shoestring {

// What a tensor is for. Each role gets a share of the cap, whatever the scale of its values.
// The numbers are the packet format's, and permanent.
enum class Role : uint8_t {
  kParameter = 0,
  kGradient = 1,
  kActivation = 2,
  kOptimizer = 3,
  kControlVariate = 4,
  kBuffer = 5,
};

// One role for all tensors, or roles by name (in a list, by position: "0", "1", ...). A tensor
// left out is a buffer if it is recognised as a running statistic, and otherwise a parameter.
using Roles = std::variant<std::map<std::string, Role>, Role>;

// Under a budget, kBest looks for low-rank structure, and never has more error than kFast, which
// is several times quicker.
enum class Effort : uint8_t { kBest = 0, kFast = 1 };

// The parsers throw Error, listing the valid names.
std::string_view role_name(Role role);
Role parse_role(std::string_view name);
Effort parse_effort(std::string_view name);

// Set at most one of the four budgets. With none, packing is bit-exact.
struct PackOptions {
  // Hard caps on the whole packet, headers included. The encoder seeks the least error within.
  std::optional<uint64_t> max_bytes{};
  std::optional<double> ratio{};  // the cap is the tensors' own bytes divided by this
  std::optional<double> bits{};   // the cap is this many bits for each element
  // A floor in dB on each lossy tensor's difference. The encoder seeks the fewest bytes above it.
  std::optional<double> snr{};

  Effort effort = Effort::kBest;
  Roles roles{};
  int threads = 1;  // the packet does not depend on it
};

struct UnpackOptions {
  // A packet with no base states its own shapes. It is refused, before anything is allocated, if
  // its tensors would take more than this. With a base, the base bounds them.
  uint64_t max_decoded_bytes = uint64_t{8} << 30;
  int threads = 1;  // the result does not depend on it
};

}  // namespace shoestring
