#include "base/dtype.h"

#include <array>
#include <cfloat>
#include <string>

#include "shoestring/error.h"

namespace shoestring {
namespace {

// Indexed by DType. float8_e8m0fnu is a bare exponent that scales other tensors, and a 4-bit float
// has no precision to spare, so both are kept exact like integers.
constexpr std::array<DTypeTraits, 23> kTraits = {{
    {"float32", 4, Kind::kFloat, {23, 127, 0x7F7FFFFF, FLT_MAX}},
    {"float64", 8, Kind::kFloat, {52, 1023, 0x7FEFFFFFFFFFFFFF, DBL_MAX}},
    {"float16", 2, Kind::kFloat, {10, 15, 0x7BFF, 65504}},
    {"bfloat16", 2, Kind::kFloat, {7, 127, 0x7F7F, 0x1.FEp127}},
    {"float8_e4m3fn", 1, Kind::kFloat, {3, 7, 0x7E, 448}},
    {"float8_e5m2", 1, Kind::kFloat, {2, 15, 0x7B, 57344}},
    {"float8_e4m3fnuz", 1, Kind::kFloat, {3, 8, 0x7F, 240, false}},
    {"float8_e5m2fnuz", 1, Kind::kFloat, {2, 16, 0x7F, 57344, false}},
    {"float8_e8m0fnu", 1, Kind::kUnsigned},
    {"bool", 1, Kind::kUnsigned},
    {"int8", 1, Kind::kSigned},
    {"int16", 2, Kind::kSigned},
    {"int32", 4, Kind::kSigned},
    {"int64", 8, Kind::kSigned},
    {"uint8", 1, Kind::kUnsigned},
    {"uint16", 2, Kind::kUnsigned},
    {"uint32", 4, Kind::kUnsigned},
    {"uint64", 8, Kind::kUnsigned},
    {"complex64", 8, Kind::kComplex},
    {"complex128", 16, Kind::kComplex},
    {},
    {"float4_e2m1fn_x2", 1, Kind::kUnsigned},
    {"opaque", 1, Kind::kUnsigned},
}};

}  // namespace

bool is_dtype(size_t number) { return number < kTraits.size() && kTraits[number].size != 0; }

const DTypeTraits& traits(DType dtype) {
  const auto id = static_cast<size_t>(dtype);
  if (!is_dtype(id)) throw Unsupported("there is no dtype number " + std::to_string(id));
  return kTraits[id];
}

DType value_type(DType dtype) {
  if (dtype == DType::kComplex64) return DType::kFloat32;
  if (dtype == DType::kComplex128) return DType::kFloat64;
  return dtype;
}

std::string_view dtype_name(DType dtype) { return traits(dtype).name; }

std::optional<DType> find_dtype(std::string_view name) {
  for (size_t id = 0; id < kTraits.size(); ++id) {
    if (is_dtype(id) && kTraits[id].name == name) return static_cast<DType>(id);
  }
  return std::nullopt;
}

}  // namespace shoestring
