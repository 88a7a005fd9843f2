#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <new>

#include "bindings.h"

namespace shoestring::python {
namespace {

using Layout = std::vector<std::tuple<std::string, std::string, Shape>>;
using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// The core takes bare pointers, so this keeps what it needs to check their lengths.
struct CheckedSync : Sync {
  CheckedSync(const std::vector<Tensor>& layout, const SyncOptions& options)
      : Sync(layout, options) {
    for (const Tensor& tensor : layout)
      value_sizes.push_back(Tensor{.dtype = tensor.dtype}.nbytes());
  }

  // Calls `use` with the pointers, and without the GIL.
  template <class Use>
  auto with_weights(size_t part, const std::vector<Memory>& weights, const Use& use) {
    const std::span<const Slab> own = slabs(part);
    std::vector<void*> pointers;
    for (size_t i = 0; i < std::min(weights.size(), own.size()); ++i) {
      if (weights[i].size() != own[i].count * value_sizes[own[i].tensor])
        throw Error("a parameter has changed its shape or dtype since Sync was made");
      pointers.push_back(weights[i].data());
    }
    return without_gil([&] { return use(pointers); });
  }

  std::vector<uint64_t> value_sizes;
};

void construct(CheckedSync* self, const Layout& layout, size_t rank, size_t ranks,
               uint64_t reserve_bytes, int threads) {
  std::vector<Tensor> tensors;
  for (const auto& [name, dtype, shape] : layout)
    tensors.push_back({name, find_dtype(dtype).value_or(DType::kOpaque), shape});
  new (self) CheckedSync(tensors, {rank, ranks, reserve_bytes, threads});
}

std::vector<std::tuple<size_t, uint64_t, uint64_t>> slabs(const CheckedSync& sync, size_t part) {
  std::vector<std::tuple<size_t, uint64_t, uint64_t>> all;
  for (const Slab& slab : sync.slabs(part)) all.emplace_back(slab.tensor, slab.first, slab.count);
  return all;
}

void share(CheckedSync& sync, size_t part, const std::vector<Memory>& weights) {
  sync.with_weights(part, weights, [&](Sync::Weights own) { sync.share(part, own); });
}

void rejoin(CheckedSync& sync, size_t part, const std::vector<Memory>& weights) {
  sync.with_weights(part, weights, [&](Sync::Weights own) { sync.rejoin(part, own); });
}

void begin(CheckedSync& sync, const std::vector<Memory>& weights, bool is_closing) {
  sync.with_weights(sync.next_part(), weights, [&](Sync::Weights own) {
    is_closing ? sync.begin_closing(own) : sync.begin(own);
  });
}

void land(CheckedSync& sync, const std::vector<Memory>& weights) {
  sync.with_weights(sync.meetings().at(0)->part(), weights,
                    [&](Sync::Weights own) { sync.land(own); });
}

nb::ndarray<nb::numpy, uint8_t> save(const CheckedSync& sync) {
  auto bytes = std::make_unique<Bytes>(without_gil([&] { return sync.save(); }));
  const nb::capsule owner(bytes.get(),
                          [](void* held) noexcept { delete static_cast<Bytes*>(held); });
  Bytes& owned = *bytes.release();
  return {owned.data(), {owned.size()}, owner};
}

}  // namespace

void bind_sync(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Sync::Meeting>(module, "Meeting")
      .def("part", &Sync::Meeting::part)
      .def(
          "exchange",
          [](Sync::Meeting& meeting, const nb::callable& all_to_all) {
            without_gil([&] { meeting.exchange(to_transport(all_to_all)); });
          },
          "all_to_all"_a);
  nb::class_<CheckedSync>(module, "Sync")
      .def("__init__", construct, "layout"_a, "rank"_a, "ranks"_a, "reserve_bytes"_a, "threads"_a)
      .def("set_budget", &Sync::set_budget, "bytes_per_step"_a)
      .def("budget", &Sync::budget)
      .def("period", [](const CheckedSync& sync) { return sync.period().steps; })
      .def("parts", &Sync::parts)
      .def("slabs", slabs, "part"_a)
      .def("share", share, "part"_a, "weights"_a.noconvert())
      .def("count_step", &Sync::count_step)
      .def("is_turn_due", &Sync::is_turn_due)
      .def("next_part", &Sync::next_part)
      .def("begin", begin, "weights"_a.noconvert(), "is_closing"_a)
      .def("meetings", &Sync::meetings)
      .def("is_landing_due", &Sync::is_landing_due)
      .def("land", land, "weights"_a.noconvert())
      .def("is_finished", &Sync::is_finished)
      .def("rejoin", rejoin, "part"_a, "weights"_a.noconvert())
      .def("steps", &Sync::steps)
      .def("bytes_sent", &Sync::bytes_sent)
      .def("charge", &Sync::charge, "nbytes"_a)
      .def("progress", &Sync::progress)
      .def("save", save)
      .def(
          "load",
          [](CheckedSync& sync, const ByteArray& saved) {
            without_gil([&] { sync.load(view(saved)); });
          },
          "saved"_a);
  module.def("budget_for_link", budget_for_link, "bytes_per_second"_a, "step_seconds"_a, "values"_a,
             "ranks"_a);
}

}  // namespace shoestring::python
