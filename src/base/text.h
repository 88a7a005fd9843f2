// Users' text on its way into messages and packets.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "shoestring/tensor.h"

namespace shoestring {

bool is_utf8(std::string_view text);

// In single quotes, on one line, with control characters escaped and a very long text cut short.
std::string quote(std::string_view text);

// "float32 (3, 4)"
std::string describe(DType dtype, const Shape& shape);

// The shortest text that reads back as `value`.
std::string describe(double value);

// Sixteen hexadecimal digits.
std::string describe_fingerprint(uint64_t fingerprint);

// Says that `tensor` has another dtype or shape than `expected` has `where`.
std::string describe_mismatch(const Tensor& tensor, const Tensor& expected, std::string_view where);

// The position of `name` among `choices`. Throws Error, listing them.
size_t choose(std::string_view what, std::string_view name,
              std::span<const std::string_view> choices);

}  // namespace shoestring
