// What the library knows about each dtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/bytes.h"
#include "shoestring/tensor.h"

namespace shoestring {

enum class Kind : uint8_t { kFloat, kSigned, kUnsigned, kComplex };

// The layout of a binary floating-point type with a sign bit.
struct FloatFormat {
  int mantissa_bits = 0;
  int bias = 0;
  uint64_t max_bits = 0;  // of the largest finite value; every larger magnitude is Inf or NaN
  double max = 0;
  bool has_negative_zero = true;  // if not, that pattern is the only NaN
};

struct DTypeTraits {
  std::string_view name;
  size_t size = 0;
  Kind kind = Kind::kFloat;
  FloatFormat format{};
};

// Whether a dtype has this number.
bool is_dtype(size_t number);

const DTypeTraits& traits(DType dtype);

inline size_t size_of(DType dtype) { return traits(dtype).size; }
inline bool is_float(DType dtype) { return traits(dtype).kind == Kind::kFloat; }

// A complex tensor is coded as real values, two to an element. Other dtypes are their own.
DType value_type(DType dtype);

// Returns `use(Word{})`, where Word is the unsigned integer type of `size` bytes.
template <class Use>
decltype(auto) with_word(size_t size, const Use& use) {
  if (size == 1) return use(uint8_t{});
  if (size == 2) return use(uint16_t{});
  if (size == 4) return use(uint32_t{});
  return use(uint64_t{});
}

// The bits of the `index`th value of `size` bytes, for code that need not be fast.
inline uint64_t load_word(const void* values, size_t size, size_t index) {
  return with_word(size, [&]<class Word>(Word) -> uint64_t { return load<Word>(values, index); });
}

inline void store_word(uint64_t bits, void* values, size_t size, size_t index) {
  with_word(size, [&]<class Word>(Word) { store(static_cast<Word>(bits), values, index); });
}

// Returns `use(Real{})`, where Real is the narrowest of float and double that holds `dtype`.
template <class Use>
decltype(auto) with_real(DType dtype, const Use& use) {
  if (dtype == DType::kFloat64) return use(double{});
  return use(float{});
}

}  // namespace shoestring
