#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

Scalar to_scalar(nb::handle name, nb::handle value) {
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (int64_t integer = 0; nb::isinstance<nb::int_>(value) && nb::try_cast(value, integer)) {
    return integer;
  }
  if (std::string text; nb::try_cast(value, text)) return text;
  throw Unsupported(
      std::string("extra ") + nb::repr(name).c_str() + " cannot travel (its type is " +
      nb::inst_name(value).c_str() +
      "); extras are bools, 64-bit integers, floats, UTF-8 strings and lists of them");
}

}  // namespace

Extras to_extras(const nb::dict& extras) {
  Extras converted;
  for (const auto [name, value] : extras) {
    std::string text;
    if (!nb::try_cast(name, text)) {
      throw Unsupported(std::string("an extra's name must be a string, not ") +
                        nb::repr(name).c_str());
    }
    if (nb::isinstance<nb::list>(value)) {
      std::vector<Scalar> list;
      for (const nb::handle item : value) list.push_back(to_scalar(name, item));
      converted.emplace_back(std::move(text), std::move(list));
    } else {
      converted.emplace_back(std::move(text), to_scalar(name, value));
    }
  }
  return converted;
}

nb::dict from_extras(const Extras& extras) {
  nb::dict converted;
  for (const auto& [name, value] : extras) converted[nb::cast(name)] = nb::cast(value);
  return converted;
}

}  // namespace shoestring::python
