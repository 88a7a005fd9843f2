#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <string>

#include "bindings.h"

namespace shoestring::python {
namespace {

using Array = nb::ndarray<nb::ro, nb::device::cpu>;

std::string name_of(nb::dlpack::dtype dtype) {
  const std::string bits = std::to_string(dtype.bits);
  switch (static_cast<nb::dlpack::dtype_code>(dtype.code)) {
    case nb::dlpack::dtype_code::Int:
      return "int" + bits;
    case nb::dlpack::dtype_code::UInt:
      return "uint" + bits;
    case nb::dlpack::dtype_code::Float:
      return "float" + bits;
    case nb::dlpack::dtype_code::Bfloat:
      return "bfloat" + bits;
    case nb::dlpack::dtype_code::Complex:
      return "complex" + bits;
    case nb::dlpack::dtype_code::Bool:
      return "bool";
    default:
      return "DLPack type " + std::to_string(dtype.code);
  }
}

// `dtype` is for the types that cross as plain integers of their size.
void append(Tensors& tensors, std::string name, const Array& array,
            const std::optional<std::string>& dtype) {
  const std::string type_name = dtype ? *dtype : name_of(array.dtype());
  const std::optional<DType> type = find_dtype(type_name);
  if (!type || Tensor{.dtype = *type}.nbytes() != array.itemsize()) {
    throw Unsupported("has the dtype " + type_name + ", which cannot be packed");
  }
  tensors.items.push_back({std::move(name),
                           *type,
                           {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                           array.data(),
                           {array.stride_ptr(), array.stride_ptr() + array.ndim()},
                           std::make_shared<Array>(array)});
}

// Makes the last tensor, a vector, the elements of a sparse one.
void scatter_last(Tensors& tensors, Shape shape, const IndexArray& positions) {
  Tensor& tensor = tensors.items.at(tensors.items.size() - 1);
  if (tensor.shape != Shape{positions.size()})
    throw Unsupported("has not one value for each index");
  tensor.shape = std::move(shape);
  tensor.positions = std::make_shared<const std::vector<uint64_t>>(
      positions.data(), positions.data() + positions.size());
}

nb::capsule holding(std::shared_ptr<const void> memory) {
  using Owner = std::shared_ptr<const void>;
  return {new Owner(std::move(memory)),
          [](void* held) noexcept { delete static_cast<Owner*>(held); }};
}

// Hands the memory of tensors that the library made over to NumPy.
nb::list export_items(const Tensors& tensors) {
  nb::list items;
  for (const Tensor& tensor : tensors.items) {
    const nb::ndarray<nb::numpy, uint8_t> bytes(const_cast<void*>(tensor.data), {tensor.nbytes()},
                                                holding(tensor.owner));
    std::optional<nb::ndarray<nb::numpy, const uint64_t>> positions;
    if (const auto& at = tensor.positions) positions = {at->data(), {at->size()}, holding(at)};
    items.append(
        nb::make_tuple(tensor.name, dtype_name(tensor.dtype), tensor.shape, bytes, positions));
  }
  return items;
}

}  // namespace

void bind_tensors(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Tensors>(module, "Tensors")
      .def(nb::init<>())
      .def_rw("is_list", &Tensors::is_list)
      .def("append", append, "name"_a, "array"_a.noconvert(), "dtype"_a.none())
      .def("scatter_last", scatter_last, "shape"_a, "positions"_a)
      .def("export", export_items);
  module.def("is_extra_state", is_extra_state, "name"_a);
  module.def(
      "is_dtype", [](std::string_view name) { return find_dtype(name).has_value(); }, "name"_a);
}

}  // namespace shoestring::python
