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
using Rows = nb::ndarray<float, nb::shape<3, -1>, nb::c_contig, nb::device::cpu>;

// The core takes bare pointers, so this keeps what it needs to check their lengths.
struct CheckedSync : Sync {
  CheckedSync(const std::vector<Tensor>& layout, const SyncOptions& options)
      : Sync(layout, options) {
    for (const Tensor& tensor : layout)
      value_sizes.push_back(Tensor{.dtype = tensor.dtype}.nbytes());
  }

  void check(size_t tensor, uint64_t count, const Memory& weights) const {
    if (weights.size() != count * value_sizes.at(tensor))
      throw Error("a parameter has changed its shape or dtype since Sync was made");
  }

  // Calls `use` with the pointers, and without the GIL.
  template <class Use>
  auto with_weights(size_t part, const std::vector<Memory>& weights, const Use& use) {
    const std::span<const Slab> own = slabs(part);
    std::vector<void*> pointers;
    for (size_t i = 0; i < std::min(weights.size(), own.size()); ++i) {
      check(own[i].tensor, own[i].count, weights[i]);
      pointers.push_back(weights[i].data());
    }
    return without_gil([&] { return use(pointers); });
  }

  std::vector<uint64_t> value_sizes;
};

void construct(CheckedSync* self, const Layout& layout, size_t rank, size_t ranks,
               uint64_t reserve_bytes, int threads, std::vector<size_t> cohorts, bool in_batches) {
  std::vector<Tensor> tensors;
  for (const auto& [name, dtype, shape] : layout)
    tensors.push_back({name, find_dtype(dtype).value_or(DType::kOpaque), shape});
  new (self)
      CheckedSync(tensors, {rank, ranks, reserve_bytes, threads, std::move(cohorts), in_batches});
}

std::vector<std::tuple<size_t, uint64_t, uint64_t>> slabs(const CheckedSync& sync, size_t part) {
  std::vector<std::tuple<size_t, uint64_t, uint64_t>> all;
  for (const Slab& slab : sync.slabs(part)) all.emplace_back(slab.tensor, slab.first, slab.count);
  return all;
}

void share(CheckedSync& sync, size_t part, const std::vector<Memory>& weights) {
  sync.with_weights(part, weights, [&](Sync::Weights own) { sync.share(part, own); });
}

bool rejoin(CheckedSync& sync, size_t part, const std::vector<Memory>& weights) {
  return sync.with_weights(part, weights,
                           [&](Sync::Weights own) { return sync.rejoin(part, own); });
}

void drop_updates(CheckedSync& sync, size_t part, const std::vector<Memory>& weights) {
  sync.with_weights(part, weights, [&](Sync::Weights own) { sync.drop_updates(part, own); });
}

std::shared_ptr<Sync::Meeting> begin(CheckedSync& sync, const std::vector<Memory>& weights,
                                     bool is_closing) {
  return sync.with_weights(sync.next_part(), weights, [&](Sync::Weights own) {
    return is_closing ? sync.begin_closing(own) : sync.begin(own);
  });
}

void land(CheckedSync& sync, const std::vector<Memory>& weights) {
  sync.with_weights(sync.meetings().at(0)->part(), weights,
                    [&](Sync::Weights own) { sync.land(own); });
}

template <class Float>
SyncValues<Float> values_in(const Rows& rows) {
  const size_t count = rows.shape(1);
  return {{rows.data(), count}, {rows.data() + count, count}, {rows.data() + (2 * count), count}};
}

void read_values(const CheckedSync& sync, size_t tensor, const Memory& weights, const Rows& rows) {
  sync.check(tensor, rows.shape(1), weights);
  without_gil([&] { sync.read_values(tensor, weights.data(), values_in<float>(rows)); });
}

void write_values(CheckedSync& sync, size_t tensor, const Memory& weights, const Rows& rows) {
  sync.check(tensor, rows.shape(1), weights);
  without_gil([&] { sync.write_values(tensor, weights.data(), values_in<const float>(rows)); });
}

// Gives each rank's share of the mean.
std::vector<float> shares_for(const std::vector<std::tuple<float, float, bool>>& given) {
  std::vector<Report> reports;
  reports.reserve(given.size());
  for (const auto& [weight, size, is_sudden] : given) reports.push_back({weight, size, is_sudden});
  const std::vector<Voice> voices = voices_for(reports);
  const float total = total_weight(voices);
  std::vector<float> shares;
  shares.reserve(voices.size());
  for (const Voice& voice : voices) shares.push_back(voice.is_heard ? voice.weight / total : 0);
  return shares;
}

void bind_voices(nb::module_& module) {
  using namespace nb::literals;
  module.def("shares_for", shares_for, "reports"_a);
  nb::class_<SizeHistory>(module, "SizeHistory")
      .def(nb::init<float>(), "usual"_a)
      .def_ro("usual", &SizeHistory::usual)
      .def("is_sudden", &SizeHistory::is_sudden, "size"_a)
      .def("note", &SizeHistory::note, "size"_a);
}

}  // namespace

void bind_sync(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Sync::Meeting>(module, "Meeting")
      .def("part", &Sync::Meeting::part)
      .def("is_finite", &Sync::Meeting::is_finite)
      .def(
          "exchange",
          [](Sync::Meeting& meeting, const nb::callable& all_to_all) {
            without_gil([&] { meeting.exchange(to_transport(all_to_all)); });
          },
          "all_to_all"_a);
  nb::class_<CheckedSync>(module, "Sync")
      .def("__init__", construct, "layout"_a, "rank"_a, "ranks"_a, "reserve_bytes"_a, "threads"_a,
           "cohorts"_a, "in_batches"_a)
      .def("set_budget", &Sync::set_budget, "bytes_per_step"_a)
      .def("budget", &Sync::budget)
      .def("period", &Sync::period)
      .def("set_pace", &Sync::set_pace, "pace"_a, "samples"_a)
      .def("regroup", &Sync::regroup, "rank"_a, "ranks"_a)
      .def("parts", &Sync::parts)
      .def("slabs", slabs, "part"_a)
      .def("share", share, "part"_a, "weights"_a.noconvert())
      .def("count_step", &Sync::count_step)
      .def("turns_due", &Sync::turns_due)
      .def("batch", &Sync::batch)
      .def("next_part", &Sync::next_part)
      .def("begin", begin, "weights"_a.noconvert(), "is_closing"_a)
      .def("meetings", &Sync::meetings)
      .def("is_landing_due", &Sync::is_landing_due)
      .def("land", land, "weights"_a.noconvert())
      .def("drop_updates", drop_updates, "part"_a, "weights"_a.noconvert())
      .def("is_finished", &Sync::is_finished)
      .def("rejoin", rejoin, "part"_a, "weights"_a.noconvert())
      .def("steps", &Sync::steps)
      .def("set_steps", &Sync::set_steps, "steps"_a)
      .def("left_out", &Sync::left_out)
      .def("bytes_sent", &Sync::bytes_sent)
      .def("charge", &Sync::charge, "nbytes"_a)
      .def("progress", &Sync::progress)
      .def("read_values", read_values, "tensor"_a, "weights"_a.noconvert(), "rows"_a.noconvert())
      .def("write_values", write_values, "tensor"_a, "weights"_a.noconvert(), "rows"_a.noconvert())
      .def("save", [](const CheckedSync& sync) { return to_bytes(sync.save()); })
      .def(
          "load",
          [](CheckedSync& sync, const ByteArray& saved) {
            without_gil([&] { sync.load(view(saved)); });
          },
          "saved"_a);
  bind_voices(module);
  module.def("budget_for_link", budget_for_link, "bytes_per_second"_a, "step_seconds"_a, "values"_a,
             "ranks"_a);
}

}  // namespace shoestring::python
