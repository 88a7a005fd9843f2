// What the binding files share. There is one for each public header.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/variant.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "gil.h"
#include "shoestring/shoestring.h"

namespace shoestring::python {

namespace nb = nanobind;

void bind_errors(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_policy(nb::module_& module);
void bind_interop(nb::module_& module);
void bind_options(nb::module_& module);
void bind_packet(nb::module_& module);
void bind_sender(nb::module_& module);
void bind_aggregator(nb::module_& module);
void bind_summable(nb::module_& module);
void bind_numerics(nb::module_& module);
void bind_publisher(nb::module_& module);
void bind_subscriber(nb::module_& module);
void bind_all_reduce(nb::module_& module);
void bind_sync(nb::module_& module);
void bind_recompute(nb::module_& module);
void bind_placement(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_files(nb::module_& module);

using RoleNames = std::variant<std::string, std::map<std::string, std::string>>;
Roles parse_roles(const RoleNames& names);

// None comes as nullptr.
using BaseArgument = std::variant<const Tensors*, const Base*>;

inline BaseRef to_base(BaseArgument base) {
  return base.index() == 0 ? BaseRef(std::get<0>(base)) : BaseRef(*std::get<1>(base));
}

using IndexArray = nb::ndarray<const uint64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Bytes, or a file that is mapped as a NumPy array.
using ByteArray = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Throw Unsupported for a value that extras cannot hold.
Extras to_extras(const nb::dict& extras);
nb::dict from_extras(const Extras& extras);

nb::tuple from_info(const PacketInfo& info);

inline ByteSpan view(const ByteArray& bytes) { return {bytes.data(), bytes.size()}; }

using RouteArgument = std::vector<ByteArray>;

inline std::vector<ByteSpan> view(const RouteArgument& route) {
  std::vector<ByteSpan> packets;
  packets.reserve(route.size());
  for (const ByteArray& packet : route) packets.push_back(view(packet));
  return packets;
}

inline ByteSpan view(const nb::bytes& bytes) {
  return {static_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

inline nb::bytes to_bytes(ByteSpan bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// Takes the GIL for each call of `all_to_all`, which must outlive the result.
AllToAll to_transport(const nb::callable& all_to_all);

// Runs `write` without the GIL, and has it write its packet straight into a bytes object.
nb::bytes collect_packet(const std::function<void(const PacketAllocator&)>& write);

}  // namespace shoestring::python
