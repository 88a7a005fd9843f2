#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace shoestring::python {
namespace {

void construct(Publisher* publisher, const Tensors& initial, const PackOptions& options,
               std::optional<bool> error_feedback, size_t history,
               const std::optional<std::string>& dtype, const std::vector<std::string>& uncast) {
  const PublishOptions all{options, error_feedback, history,
                           dtype ? find_dtype(*dtype) : std::nullopt, uncast};
  without_gil([&] { new (publisher) Publisher(initial, all); });
}

nb::bytes patch_from(const Publisher& publisher, const RouteArgument& route) {
  return to_bytes(without_gil([&] { return publisher.patch_from(view(route)); }));
}

void resume(Publisher& publisher, const RouteArgument& route) {
  without_gil([&] { publisher.resume(view(route)); });
}

nb::bytes publish(Publisher& publisher, const Tensors& model, const nb::dict& extras) {
  const Extras converted = to_extras(extras);
  return collect_packet(
      [&](const PacketAllocator& allocate) { publisher.publish_into(allocate, model, converted); });
}

nb::list catch_up(const Publisher& publisher, std::optional<uint64_t> fingerprint) {
  nb::list packets;
  for (const Bytes& packet : without_gil([&] { return publisher.catch_up(fingerprint); })) {
    packets.append(to_bytes(packet));
  }
  return packets;
}

nb::bytes save(const Publisher& publisher) {
  return to_bytes(without_gil([&] { return publisher.save(); }));
}

Publisher load(const nb::bytes& saved, int threads) {
  return without_gil([&, bytes = view(saved)] { return Publisher::load(bytes, threads); });
}

}  // namespace

void bind_publisher(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<ReleasedGil> unlocked;
  nb::class_<Publisher>(module, "Publisher")
      .def("__init__", construct, "initial"_a, "options"_a, "error_feedback"_a.none(), "history"_a,
           "dtype"_a.none(), "uncast"_a)
      .def("patch_from", patch_from, "route"_a.noconvert())
      .def("resume", resume, "route"_a.noconvert())
      .def("publish", publish, "model"_a, "extras"_a, nb::call_guard<PostponedCtrlC>())
      .def("error", &Publisher::error, unlocked)
      .def("replica", &Publisher::replica, unlocked)
      .def("view", &Publisher::view)
      .def("fingerprint", &Publisher::fingerprint, unlocked)
      .def("catch_up", catch_up, "fingerprint"_a.none())
      .def("save", save)
      .def_static("load", load, "saved"_a, "threads"_a);
}

}  // namespace shoestring::python
