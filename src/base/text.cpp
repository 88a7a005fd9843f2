#include "base/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdint>

#include "shoestring/error.h"

namespace shoestring {
namespace {

constexpr std::string_view kHex = "0123456789abcdef";

struct Character {
  uint32_t code = 0;
  size_t length = 0;  // zero if malformed
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) return {lead, 1};
  if (length == 1 || length > 4 || length > text.size()) return {};

  uint32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if (std::countl_one(static_cast<uint8_t>(next)) != 1) return {};
    code = (code << 6) | (static_cast<uint8_t>(next) & 0x3FU);
  }
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code < 0xE000;
  if (code < kSmallest[length] || code > 0x10FFFF || surrogate) return {};
  return {code, length};
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = first_character(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  std::string out = "'";
  while (!text.empty() && out.size() < kLongest) {
    auto [code, length] = first_character(text);
    if (length == 0 || code < 0x20 || (code >= 0x7F && code < 0xA0)) {
      if (length == 0) code = static_cast<uint8_t>(text[0]);
      out += {'\\', 'x', kHex[code >> 4], kHex[code & 15]};
    } else {
      out += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out + (text.empty() ? "'" : "...'");
}

std::string describe(DType dtype, const Shape& shape) {
  std::string out = std::string(dtype_name(dtype)) + " (";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    out += (axis == 0 ? "" : ", ") + std::to_string(shape[axis]);
  }
  return out + (shape.size() == 1 ? ",)" : ")");
}

std::string describe(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string describe_fingerprint(uint64_t fingerprint) {
  std::string out;
  for (int shift = 60; shift >= 0; shift -= 4) out += kHex[(fingerprint >> shift) & 15];
  return out;
}

std::string describe_mismatch(const Tensor& tensor, const Tensor& expected,
                              std::string_view where) {
  return std::string(tensor.shape == expected.shape ? "wrong dtype" : "wrong shape") + ": tensor " +
         quote(tensor.name) + " is " + describe(tensor.dtype, tensor.shape) + ", but " +
         describe(expected.dtype, expected.shape) + " " + std::string(where);
}

size_t choose(std::string_view what, std::string_view name,
              std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, name);
  if (found != choices.end()) return static_cast<size_t>(found - choices.begin());

  std::string message = "unknown " + std::string(what) + " " + quote(name) + "; choose from ";
  for (const std::string_view choice : choices) {
    message += choice;
    if (choice != choices.back()) message += ", ";
  }
  throw Error(message);
}

}  // namespace shoestring
